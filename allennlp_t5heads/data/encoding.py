"""Texts to token ids within a length limit, and a note of what that loses."""

import logging
from collections import Counter
from os.path import commonprefix
from typing import List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.lines import RECORD_LIMIT, SURROGATE, chunks, excerpt, too_long
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization import TextTokenizer, add_tokens_remedy

logger = logging.getLogger(__name__)

TOKEN_LIMIT = 8192  # of a text for which the task sets no limit

_MOST_WARNINGS = 10


class Encoded(NamedTuple):
    ids: List[int]  # with the end token, cut or not
    was_cut: bool


class SideEncoder:
    """Encodes one `side` of the pairs, "source" or "target".

    A text comes in segments. Those at odd places are a template's values, and a text that is too
    long loses the end of the longest one. A text without values loses its own end. Without
    `max_tokens` nothing is cut, and a text past `TOKEN_LIMIT` is refused. Unless it `cuts`,
    `max_tokens` can only raise that limit.
    """

    def __init__(
        self,
        side: str,
        tokenizer: TextTokenizer,
        max_tokens: Optional[int],
        model_name: str,
        cuts: bool = True,
    ) -> None:
        self.side = side
        self.limit_key = f"{side}_max_tokens"
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens if cuts else None
        self._longest = self.max_tokens or max(max_tokens or 0, TOKEN_LIMIT)
        self.model_name = model_name
        self._warnings: "Counter[str]" = Counter()

    def encode(self, texts: Sequence[Sequence[str]]) -> List[Encoded]:
        rows: List[Encoded] = []
        shortened = (list(map(self._enough_of, segments)) for segments in texts)
        for chunk in chunks(shortened, len(texts), lambda segments: sum(map(len, segments))):
            rows += map(self._fit, chunk, self.tokenizer.encode(list(map("".join, chunk))))
        return rows

    def check(self, segments: Sequence[str], place: str) -> None:
        """Refuse now, while its `place` is known, a text that `encode` would."""
        if self.max_tokens is None and 4 * sum(map(len, segments)) >= TOKEN_LIMIT:
            try:
                self.encode([segments])
            except InputError as error:
                raise InputError(f"{place}: {error.message}") from None

    def encode_and_warn(self, texts: Sequence[Sequence[str]]) -> List[Encoded]:
        """For texts that no summary has covered."""
        wholes = list(map("".join, texts))
        rows = self.encode(texts)
        cut = [text for text, row in zip(wholes, rows) if row.was_cut]
        if cut:
            self._warn(
                "cut",
                f"{len(cut)} {self.side}(s) truncated to {self.max_tokens} tokens "
                f"(`{self.limit_key}`), such as {excerpt(cut[0], 60)}.",
            )
        unknown = [text for text, row in zip(wholes, rows) if self.tokenizer.unk_id in row.ids]
        if unknown:
            characters = self.unknown_characters(unknown[0])
            self._warn(
                "unknown",
                f"{len(unknown)} {self.side}(s) with text that the tokenizer cannot represent, "
                f"such as {excerpt(characters, 20)}. "
                + add_tokens_remedy(self.model_name, characters[:20]),
            )
        return rows

    def unknown_characters(self, text: str) -> str:
        return self.tokenizer.unrepresentable(self._enough_of(text))

    def check_text(self, text: str) -> None:
        if len(text) > RECORD_LIMIT:
            raise too_long(f"The {self.side} {excerpt(text, 40)}")
        # Bytes that a terminal's encoding cannot decode arrive as lone surrogates.
        if SURROGATE.search(text):
            raise InputError(f"The {self.side} {text[:40]!a} is not valid UTF-8. Convert it.")

    def _enough_of(self, text: str) -> str:
        """A start that is well over the limit, since tokenizing takes 30 times a text's memory."""
        self.check_text(text)
        enough = 2 * self._longest
        size = 16 * enough
        while size < len(text) and len(self.tokenizer.encode([text[:size]])[0]) < enough:
            size *= 2
        return text[:size]

    def _fit(self, segments: Sequence[str], ids: List[int]) -> Encoded:
        if len(ids) <= self._longest:
            return Encoded(ids, False)
        if self.max_tokens is None:
            raise InputError(
                f"The {self.side} {excerpt(''.join(segments), 40)} is over the limit of "
                f"{self._longest:,} tokens. Split it, or set `{self.limit_key}`, which may be "
                "higher."
            )
        # A value's tokens lie between the ends of the texts up to it and through it.
        starts = ["".join(segments[:count]) for count in range(1, len(segments))]
        ends = [len(commonprefix([ids, row[:-1]])) for row in self.tokenizer.encode(starts)]
        values = [list(range(start, end)) for start, end in zip(ends[::2], ends[1::2])]
        dropped: set = set()
        while len(ids) - len(dropped) > self.max_tokens and any(values):
            dropped.add(max(values, key=len).pop())
        kept = [token for position, token in enumerate(ids) if position not in dropped]
        return Encoded(kept[:-1][: self.max_tokens - 1] + kept[-1:], True)

    def _warn(self, kind: str, message: str) -> None:
        self._warnings[kind] += 1
        if self._warnings[kind] < _MOST_WARNINGS:
            logger.warning(message)
        elif self._warnings[kind] == _MOST_WARNINGS:
            logger.warning(f"{message} This is the last warning of its kind.")
