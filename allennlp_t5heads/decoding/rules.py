"""Which tokens may follow an output so far, under a grammar, bans, prefixes and n-gram blocking."""

import bisect
import codecs
import re
from functools import lru_cache, reduce
from typing import Dict, List, Optional, Sequence, Tuple

import numpy

from allennlp_t5heads.data.grammars import GRAMMARS
from allennlp_t5heads.decoding.grammar import Cursor, grammar_for
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.tokenization import TextTokenizer

_STEERING = ("banned", "no_repeat_ngram_size", "min_steps", "target_prefixes", "constraints")


class Rules:
    """One job's rules. A mask has a bit for each id, lowest first, set if the id is allowed."""

    def __init__(
        self,
        options: SearchOptions,
        geometry: Geometry,
        tokenizer: Optional[TextTokenizer],
        limit: int,
    ) -> None:
        self.size, self._options, self._geometry = geometry.vocab_size, options, geometry
        self._with_text = self.size if tokenizer is None else min(self.size, len(tokenizer))
        self._prefix: List[int] = []
        self._bans = self._word_starts = None
        self.cursor: Optional[Cursor] = None
        if tokenizer is None and options.has_grammar:
            raise InputError("json_schema and regex need the model's tokenizer. Use a predictor.")
        if tokenizer is None or options.choices is not None:  # Choices are checked as whole texts.
            return
        if options.banned:
            self._bans = _bans_for(tokenizer, tuple(options.banned), self.size)
        prefix = options.target_prefixes
        if prefix:
            assert isinstance(prefix, str)
            self._prefix = _prefix_tokens(tokenizer, prefix, options, limit)
            ends_word = prefix.strip() and prefix[-1] == " "
            if ends_word and not tokenizer.decode([self._prefix])[0].endswith(" "):
                self._word_starts = _word_starts(tokenizer, self.size)
        if options.has_grammar:
            self.cursor = grammar_for(tokenizer, options).cursor(self.size, options.model_name)
            if not self.cursor.can_begin(self._prefix):
                raise InputError(
                    f"No output that {self.cursor.name} allows begins with {prefix!r}. Change "
                    "that in target_prefixes."
                )

    def allowed(self, tokens: Sequence[int], with_grammar: bool = True) -> Optional[numpy.ndarray]:
        """The mask for the token after `tokens`, or None if any may come."""
        options, step = self._options, len(tokens)
        if step < len(self._prefix):
            return ~_mask_without([self._prefix[step]], self.size)
        never = [self._geometry.eos_token_id, *options.end_ids] * (step < options.min_steps)
        if options.no_repeat_ngram_size:
            start = self._geometry.decoder_start_token_id
            never += repeating([start, *tokens], options.no_repeat_ngram_size)
        masks = [self._word_starts] if step == len(self._prefix) else []
        if self._bans is not None:
            never += self._bans.after(tokens)
            masks.append(self._bans.always)
        if self.cursor is not None and with_grammar:
            masks.append(self.cursor.allowed(tokens))
        if never:
            masks.append(_mask_without(never, self.size))
        present = [mask for mask in masks if mask is not None]
        return reduce(numpy.bitwise_and, present) if present else None

    def masked(self, scores: numpy.ndarray, mask: Optional[numpy.ndarray]) -> numpy.ndarray:
        """Set to −∞, in place, the `scores` [vocabulary] of ids without text or outside `mask`."""
        scores[self._with_text :] = -numpy.inf
        if mask is not None:
            scores[numpy.unpackbits(mask, count=self.size, bitorder="little") == 0] = -numpy.inf
        return scores

    def names(self) -> str:
        """The options in use that can rule an output out."""
        return ", ".join(name for name in (*_STEERING, *GRAMMARS) if getattr(self._options, name))


def _mask_without(tokens: Sequence[int], size: int) -> numpy.ndarray:
    allowed = numpy.ones(size, bool)
    allowed[[token for token in tokens if token < size]] = False
    return numpy.packbits(allowed, bitorder="little")


@lru_cache(maxsize=2)
def _spellings(tokenizer: TextTokenizer) -> Tuple[List[bytes], List[int], List[bytes]]:
    """Each token's bytes, then the ids and the bytes in the order of the bytes."""
    spellings = tokenizer.token_bytes()
    return spellings, sorted(range(len(spellings)), key=spellings.__getitem__), sorted(spellings)


class Bans:
    """Phrases that no output holds. They are matched as bytes, so any split into tokens counts."""

    def __init__(self, tokenizer: TextTokenizer, phrases: Sequence[str], size: int) -> None:
        self._bytes, self._sorted_ids, self._sorted_bytes = _spellings(tokenizer)
        spellings = {phrase.encode() for phrase in phrases}
        holds_one = re.compile(b"|".join(map(re.escape, spellings))).search
        holding = [token for token, text in enumerate(self._bytes) if holds_one(text)]
        self.always = _mask_without(holding, size)
        self._longest = max(map(len, spellings))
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


_bans_for = lru_cache(maxsize=4)(Bans)


def repeating(tokens: Sequence[int], size: int) -> Sequence[int]:
    """The tokens that would make a run of `size` tokens come a second time."""
    if size == 1 or not tokens:
        return tokens
    last, begun = tokens[-1], tokens[1 - size :]
    return [
        tokens[end]
        for end in range(size - 1, len(tokens))
        if tokens[end - 1] == last and tokens[end + 1 - size : end] == begun
    ]


def _prefix_tokens(
    tokenizer: TextTokenizer, prefix: str, options: SearchOptions, limit: int
) -> List[int]:
    tokens = tokenizer.encode([prefix])[0][:-1]
    is_banned = any(phrase in prefix for phrase in options.banned)
    problem = "holds a text that banned forbids" if is_banned else ""
    if len(tokens) > limit:
        problem = f"has {len(tokens)} tokens, but max_steps and extra_steps allow {limit}"
    if tokenizer.unk_id in tokens:
        problem = f"holds {tokenizer.unrepresentable(prefix)!r}, which the tokenizer lacks"
    if problem:
        raise InputError(f"The target prefix {prefix!r} {problem}. Change it in target_prefixes.")
    return tokens


@lru_cache(maxsize=2)
def _word_starts(tokenizer: TextTokenizer, size: int) -> numpy.ndarray:
    """The mask of the tokens that begin with a space."""
    spellings = enumerate(_spellings(tokenizer)[0])
    return _mask_without([token for token, text in spellings if text[:1] != b" "], size)
