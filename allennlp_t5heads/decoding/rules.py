"""Which tokens may follow an output so far, under bans, choices, prefixes and n-gram blocking."""

import bisect
import codecs
import itertools
import re
from functools import lru_cache
from typing import Dict, List, Optional, Sequence, Set, Tuple

from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization import TextTokenizer

# Some tokenizers take away a space at these places when they decode.
_TIDIED_SPACE = re.compile(r"(?<=\S)(?=[.?!,']|n't)|(?<=')(?=\S)")
_MOST_TIDIED_SPACES = 8


class Bans:
    """Phrases that no output holds. They are matched as bytes, so any split into tokens counts."""

    def __init__(self, tokenizer: TextTokenizer, phrases: Sequence[str]) -> None:
        self._bytes = tokenizer.token_bytes()
        spellings = {text.encode() for phrase in phrases for text in _spellings(phrase)}
        holds_one = re.compile(b"|".join(map(re.escape, spellings))).search
        self.always = [token for token, text in enumerate(self._bytes) if holds_one(text)]
        self._longest = max(map(len, spellings))
        self._sorted_ids = sorted(range(len(self._bytes)), key=self._bytes.__getitem__)
        self._sorted_bytes = [self._bytes[token] for token in self._sorted_ids]
        # For each beginning of a phrase, the tokens that would complete it.
        self._completing: Dict[bytes, List[int]] = {}
        for phrase in spellings:
            for cut in range(1, len(phrase)):
                self._completing.setdefault(phrase[:cut], []).extend(self._starting(phrase[cut:]))

    def _starting(self, text: bytes) -> List[int]:
        # No UTF-8 text holds the byte 0xFF.
        start, stop = (bisect.bisect_left(self._sorted_bytes, text + end) for end in (b"", b"\xff"))
        return self._sorted_ids[start:stop]

    def after(self, tokens: Sequence[int]) -> List[int]:
        # ByT5's text leaves out stray bytes, so a phrase may run across them.
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        known = (self._bytes[token] for token in tokens if token < len(self._bytes))
        whole = decoder.decode(b"".join(known)).encode()
        tails = {whole, whole + decoder.getstate()[0]}  # with the character that has begun
        ends = {tail[-length:] for tail in tails for length in range(1, self._longest)}
        return [token for end in ends for token in self._completing.get(end, ())]


@lru_cache(maxsize=4)
def bans_for(tokenizer: TextTokenizer, phrases: Tuple[str, ...]) -> Bans:
    return Bans(tokenizer, phrases)


def _spellings(phrase: str) -> Set[str]:
    parts = _TIDIED_SPACE.split(phrase, _MOST_TIDIED_SPACES)
    gaps = itertools.product(("", " "), repeat=len(parts) - 1)
    return {parts[0] + "".join(map(str.__add__, spaces, parts[1:])) for spaces in gaps}


def repeating(tokens: List[int], size: int) -> List[int]:
    """The tokens that would make a run of `size` tokens come a second time."""
    if size == 1 or not tokens:
        return tokens
    last, begun = tokens[-1], tokens[1 - size :]
    return [
        tokens[end]
        for end in range(size - 1, len(tokens))
        if tokens[end - 1] == last and tokens[end + 1 - size : end] == begun
    ]


class Path:
    """What an output is held to: a beginning, or one of some whole texts."""

    def __init__(self) -> None:
        self.allowed: Dict[Tuple[int, ...], List[int]] = {}  # after these tokens, only those
        self.forbidden: Dict[Tuple[int, ...], List[int]] = {}
        self.texts: Dict[Tuple[int, ...], str] = {}  # of the choices, as they were written

    def add(self, tokens: Sequence[int]) -> None:
        for step, token in enumerate(tokens):
            following = self.allowed.setdefault(tuple(tokens[:step]), [])
            if token not in following:
                following.append(token)


def path_for(
    tokenizer: TextTokenizer,
    options: SearchOptions,
    choices: Optional[Sequence[str]],
    prefix: str,
    limit: int,
) -> Path:
    path = Path()
    if choices is not None:
        for text, tokens in zip(choices, distinct_ids(tokenizer, choices)):
            fits = options.min_steps < len(tokens) <= limit and text.startswith(prefix)
            if fits and not _banned_in(text, options) and not _repeats(tokens, options):
                path.add(tokens)
                path.texts[tuple(tokens)] = text
        if not path.texts:
            raise InputError(
                f"None of the choices is allowed by {steering_options(options, bool(prefix))}, "
                f"within {limit} steps. Loosen one of them, or raise max_steps."
            )
        return path
    tokens = tokenizer.encode([prefix])[0][:-1]
    problem = _banned_in(prefix, options) and "holds a text that banned forbids"
    if len(tokens) > limit:
        problem = f"has {len(tokens)} tokens, but max_steps and extra_steps allow {limit}"
    if tokenizer.unk_id in tokens:
        problem = f"holds {tokenizer.unrepresentable(prefix)!r}, which the tokenizer lacks"
    if problem:
        raise InputError(f"The target prefix {prefix!r} {problem}. Change it in target_prefixes.")
    path.add(tokens)
    if prefix.strip() and prefix[-1] == " " and not tokenizer.decode([tokens])[0].endswith(" "):
        path.forbidden[tuple(tokens)] = _within_words(tokenizer)
    return path


def distinct_ids(tokenizer: TextTokenizer, texts: Sequence[str]) -> List[List[int]]:
    """Each text's ids, which must tell it from the other texts."""
    rows = tokenizer.encode(texts)
    seen: Dict[Tuple[int, ...], str] = {}
    for text, tokens in zip(texts, rows):
        if seen.setdefault(tuple(tokens), text) != text:
            raise InputError(
                f"The model cannot tell {seen[tuple(tokens)]!r} from {text!r}: its tokenizer gives "
                "both the same tokens. Reword one, or add the tokens that it lacks (add-tokens)."
            )
    return rows


def steering_options(options: SearchOptions, has_prefix: bool) -> str:
    """The names of the options in use that can rule a token out."""
    names = ("banned", "no_repeat_ngram_size", "min_steps", "extra_steps", "constraints")
    used = [name for name in names if getattr(options, name)] + ["target_prefixes"] * has_prefix
    return ", ".join(used) or "max_steps"


def _banned_in(text: str, options: SearchOptions) -> bool:
    return any(phrase in text for phrase in options.banned)


def _repeats(tokens: List[int], options: SearchOptions) -> bool:
    size = options.no_repeat_ngram_size
    return size > 0 and any(token in repeating(tokens[:n], size) for n, token in enumerate(tokens))


@lru_cache(maxsize=2)
def _within_words(tokenizer: TextTokenizer) -> List[int]:
    """The tokens that do not begin with a space."""
    return [token for token, text in enumerate(tokenizer.token_bytes()) if text[:1] != b" "]
