"""What a search can be asked: the one definition behind Python's arguments, flags and keys."""

import dataclasses
import difflib
import math
import numbers
import reprlib
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Union

from allennlp.nn.beam_search import BeamSearch, Constraint, FinalSequenceScorer, Sampler

from allennlp_t5heads.data.grammars import GRAMMARS, grammar_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import BEAM_SIZE, MAX_STEPS, SAMPLING, TRANSFORMERS_NAMES

ALLENNLPS = ("beam_size", "max_steps", "min_steps")  # the options that its `BeamSearch` holds too
_NEAREST_OPTIONS = {
    **TRANSFORMERS_NAMES,
    "max_length": "max_steps",
    "min_length": "min_steps",
    "do_sample": "temperature",
    "bad_words_ids": "banned",
}
_MOST_OUTPUTS = 1000


class Kind(NamedTuple):
    type: type  # of the value, `list` for texts, or `dict` for a schema
    wanted: str
    accepts: Callable[[Any], bool] = lambda value: True


_POSITIVE = Kind(int, "a whole number, at least 1", lambda value: value >= 1)
_WIDTH = Kind(
    int, f"a whole number from 1 to {_MOST_OUTPUTS}", lambda value: 1 <= value <= _MOST_OUTPUTS
)
_COUNT = Kind(int, "a whole number, at least 0", lambda value: value >= 0)
_FACTOR = Kind(float, "a number above 0", lambda value: 0 < value < math.inf)
_SHARE = Kind(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
_NUMBER = Kind(float, "a number", math.isfinite)
_PHRASES = Kind(list, "a list of texts, none blank", lambda texts: all(map(str.strip, texts)))
_CHOICES = Kind(list, "a list of one or more texts", bool)
_TEXTS = Kind(list, "a list of texts")
_SCHEMA = Kind(dict, GRAMMARS["json_schema"])
_EXPRESSION = Kind(str, GRAMMARS["regex"])


def _option(default: Any, kind: Kind, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": meaning})


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    beam_size: int = _option(BEAM_SIZE, _WIDTH, "hypotheses kept at each step; 1 is greedy search")
    max_steps: int = _option(MAX_STEPS, _POSITIVE, "the most tokens in an output")
    batch_size: int = _option(32, _POSITIVE, "texts at a time")
    n_best: int = _option(1, _WIDTH, "outputs for each text: a beam's best, or samples")
    temperature: Optional[float] = _option(None, _FACTOR, "sample, with logits divided by this")
    top_k: Optional[int] = _option(None, _POSITIVE, "sample among this many likeliest tokens")
    top_p: Optional[float] = _option(None, _SHARE, "sample among tokens with this much probability")
    seed: Optional[int] = _option(None, _COUNT, "makes samples repeat")
    min_steps: int = _option(0, _COUNT, "tokens before an output may end")
    length_penalty: Optional[float] = _option(None, _NUMBER, "rank by log P / length ** this")
    extra_steps: Optional[int] = _option(None, _COUNT, "stop at the source's length plus this")
    repetition_penalty: float = _option(1.0, _FACTOR, "above 1, used tokens become less likely")
    no_repeat_ngram_size: int = _option(0, _COUNT, "no run of this many tokens comes twice")
    banned: Sequence[str] = _option((), _PHRASES, "words or phrases that no output holds")
    choices: Optional[Sequence[str]] = _option(None, _CHOICES, "answer with the likeliest of these")
    target_prefixes: Union[str, Sequence[str]] = _option("", _TEXTS, "how each output begins")
    json_schema: Optional[str] = _option(None, _SCHEMA, "each output is JSON that this describes")
    regex: Optional[str] = _option(None, _EXPRESSION, "each whole output matches this")

    model_name: str = "MODEL"  # for the commands that an error suggests
    end_ids: Sequence[int] = ()  # in place of the end token, from a generation_config.json

    # AllenNLP's parts, which only a `beam_search` block sets.
    per_node_beam_size: Optional[int] = None
    scorer: Optional[FinalSequenceScorer] = None  # None: log-probability per token
    constraints: Sequence[Constraint] = ()
    sampler: Optional[Sampler] = None
    own_search: Optional[BeamSearch] = None  # a user's subclass, which runs in place of our loop

    @property
    def samples(self) -> bool:
        return any(getattr(self, name) is not None for name in SAMPLING)

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def updated(self, **given: Any) -> "SearchOptions":
        """These options under the `given` ones, which are checked. `None` changes nothing."""
        given = {name: _checked(name, value) for name, value in given.items()}
        given = {name: value for name, value in given.items() if value is not None}
        sampling = [name for name in SAMPLING if name in given]
        if sampling and given.setdefault("beam_size", 1) > 1:
            raise InputError(
                f"{sampling[0]} asks for sampling, and beam_size {given['beam_size']} for a beam "
                "search. Leave one out, or set beam_size to 1; n_best gives several samples."
            )
        if given.get("beam_size", 1) > 1:
            given.update(dict.fromkeys(SAMPLING))
        if any(name in given for name in GRAMMARS):
            given = {**given, **dict.fromkeys(GRAMMARS), **grammar_of(given)}
        return dataclasses.replace(self, **given)

    def unsampled(self) -> "SearchOptions":
        return dataclasses.replace(self, temperature=None, top_k=None, top_p=None, sampler=None)

    def for_each(self, count: int) -> List["SearchOptions"]:
        """The options of each of `count` texts, with its own one of `target_prefixes`."""
        prefixes = self.target_prefixes
        if isinstance(prefixes, str):
            return [self] * count
        if len(prefixes) != count:
            raise InputError(
                f"There are {count} texts but {len(prefixes)} target_prefixes. Give one for each "
                'text; "" leaves an output free.'
            )
        return [dataclasses.replace(self, target_prefixes=prefix) for prefix in prefixes]

    def check(self, vocabulary: int, position_limit: Optional[int]) -> None:
        """Refuse options that contradict each other, or that this model cannot follow."""
        if self.min_steps > self.max_steps:
            raise InputError(
                f"min_steps is {self.min_steps}, which is more than max_steps ({self.max_steps})."
            )
        if self.n_best > self.beam_size and not self.samples:
            raise InputError(
                f"n_best is {self.n_best}, but beam_size is only {self.beam_size}. Raise "
                "beam_size, or sample with temperature, top_k or top_p."
            )
        if max(self.beam_size, self.per_node_beam_size or 1) > vocabulary:
            raise InputError(
                f"beam_size is {max(self.beam_size, self.per_node_beam_size or 1)}, but the "
                f"vocabulary has only {vocabulary} tokens. Lower it."
            )
        if position_limit is not None and self.max_steps > position_limit:
            raise InputError(
                f"max_steps is {self.max_steps}, but the decoder has a table of {position_limit} "
                f"positions. Lower max_steps to {position_limit}, or train with a larger "
                "module.max_positions."
            )
        if self.own_search is not None:
            for name in sorted(set(OPTIONS) - {*ALLENNLPS, "batch_size", "n_best"}):
                if getattr(self, name) != OPTIONS[name].default:
                    raise InputError(f"beam_search.type is a search of your own, without {name}.")
        if self.sampler is not None and (self.samples or self.seed is not None):
            raise InputError(
                "beam_search.sampler is a sampler of your own, which draws its own numbers. Leave "
                "out either it, or temperature, top_k, top_p and seed."
            )


OPTIONS: Dict[str, dataclasses.Field] = {
    field.name: field for field in dataclasses.fields(SearchOptions) if field.metadata
}


def for_stream(given: Dict[str, Any]) -> Dict[str, Any]:
    if any(given.get(name) not in (None, 1) for name in ("beam_size", "n_best")):
        raise InputError("A stream has one output, so beam_size and n_best (or n) must be 1.")
    return {**given, "beam_size": 1, "n_best": 1}


def refuse_unknown(name: str, others: Iterable[str] = ()) -> None:
    known = [*OPTIONS, *others]
    if name not in known:
        close = _NEAREST_OPTIONS.get(name) or "".join(difflib.get_close_matches(name, known, n=1))
        hint = f"Did you mean {close}?" if close else f"They are {', '.join(known)}."
        raise InputError(f"{name} is not an option of the search. {hint}")


def _checked(name: str, value: Any) -> Any:
    refuse_unknown(name)
    kind = OPTIONS[name].metadata["kind"]
    if value is None or name in GRAMMARS or (name == "target_prefixes" and isinstance(value, str)):
        return value
    if kind.type is list:
        is_listed = isinstance(value, Iterable) and not isinstance(value, str)
        is_listed &= not hasattr(value, "columns")  # A table would give its columns' names.
        value = list(value) if is_listed else value
        has_type = is_listed and all(isinstance(text, str) for text in value)
    else:
        number = numbers.Integral if kind.type is int else numbers.Real
        has_type = isinstance(value, number) and not isinstance(value, bool)
    try:
        if not (has_type and kind.accepts(value)):
            raise InputError(f"{name} is {reprlib.repr(value)}, but must be {kind.wanted}.")
        return tuple(value) if kind.type is list else kind.type(value)
    except OverflowError:  # a whole number that no float holds
        raise InputError(f"{name} is too large.") from None
