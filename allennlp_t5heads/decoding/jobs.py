"""What goes into a search, what it keeps for each text, and what comes out."""

from dataclasses import dataclass, field
from typing import Any, List, NamedTuple, Optional, Sequence

import numpy

from allennlp_t5heads.decoding.rules import Path


class Request(NamedTuple):
    """A source, with what its own output must be. `None` leaves that to the options."""

    source: Sequence[int]  # empty for a blank text, which gets an empty output
    choices: Optional[Sequence[str]] = None
    target_prefix: Optional[str] = None
    labels: Optional[Sequence[str]] = None  # the choices, unless it or the options have some


class Output(NamedTuple):
    text: str
    tokens: List[int]  # with the end token, unless the output was cut short
    score: float  # what ranks outputs
    log_prob: Optional[float]  # under the model alone; a user's own search gives none
    truncated: bool

    @classmethod
    def ending_at(
        cls, end: int, tokens: List[int], score: float, log_prob: Optional[float]
    ) -> "Output":
        if end in tokens:
            return cls("", tokens[: tokens.index(end) + 1], score, log_prob, False)
        return cls("", tokens, score, log_prob, True)


@dataclass
class Job:
    """One beam search, or one sample."""

    request: int  # its place among the requests
    source: Sequence[int]
    limit: int  # of steps
    path: Optional[Path] = None
    random: Optional[numpy.random.Generator] = None
    steps: int = 0
    constraint_states: List[Any] = field(default_factory=list)
    sampler_state: Any = None
    outputs: List[Output] = field(default_factory=list)  # without their texts
