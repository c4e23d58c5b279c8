"""What one request may ask, and what all may hold together. docs/serving.md states each."""

from typing import Sequence

from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError

BODY_BYTES = 1 << 20
CLIENT_SECONDS = 30  # to send a body, or to take any more of an answer
OUTPUTS = 4096  # of a request: its texts or sentences, times n_best
GRAMMAR_OUTPUTS = 16  # what a text with a grammar counts as at least, for its parser
STEERINGS = 16  # of a request: different bans and grammars, which each need tables
STOPS, STOP_LENGTH = 16, 100
ALTERNATIVES = 20

QUEUED_BYTES = 32 << 20
QUEUED_OUTPUTS = 32768

_WRITTEN_TOKENS = 32768  # beams or samples, times max_steps
_RANGES = {
    "beam_size": (1, 64),
    "n_best": (1, 64),
    "max_steps": (1, 4096),
    "length_penalty": (-10, 10),
    "repetition_penalty": (0.01, 100),
}
# The most texts, the characters of one, and the characters of all.
_LISTS = {"choices": (1000, 1000, 65536), "banned": (256, 100, 8192)}


class Refusal(InputError):
    """An error with a status of its own. Any other `InputError` gets its protocol's."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check(options: SearchOptions, own: SearchOptions) -> None:
    """Refuse a search past a limit. What the model's `own` options do is always allowed."""
    for name, (least, most) in _RANGES.items():
        value, usual = getattr(options, name), getattr(own, name)
        if value != usual and not least <= value <= max(most, usual or most):
            raise InputError(f"{name} is {value}, but this server's limits are {least} and {most}.")
    if _written(options) > max(_WRITTEN_TOKENS, _written(own)):
        raise InputError(
            f"max_steps times the beams or samples is {_written(options):,}, but this server's "
            f"limit is {_WRITTEN_TOKENS:,}. Lower one."
        )


def check_list(name: str, texts: Sequence[str]) -> None:
    count, longest, total = _LISTS[name]
    lengths = list(map(len, texts))
    if len(texts) > count or max(lengths, default=0) > longest or sum(lengths) > total:
        raise InputError(
            f"{name} is over this server's limit of {count:,} texts, with {longest:,} characters "
            f"in one and {total:,} in all."
        )


def _written(options: SearchOptions) -> int:
    return max(options.beam_size, options.n_best) * options.max_steps


class Room:
    """Something that requests share. One gets half of what is free at most, so small ones fit."""

    def __init__(self, size: int) -> None:
        self.free = size

    def take(self, amount: int) -> None:
        if 2 * amount > self.free:
            raise full()
        self.free -= amount

    def give_back(self, amount: int) -> None:
        self.free += amount


def full() -> Refusal:
    return Refusal(429, "The server's queue is full. Try again in a moment.")
