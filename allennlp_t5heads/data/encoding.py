"""Texts to token ids within a length limit, and what that loses."""

import logging
from collections import Counter
from typing import List, NamedTuple, Optional, Sequence, Set

from allennlp_t5heads.data.lines import RECORD_LIMIT, SURROGATE, excerpt, too_long
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

UNKNOWN_REMEDY = (
    "The model can neither read nor write such text. Use a checkpoint whose vocabulary covers it, "
    "such as google/mt5-small or google/byt5-small, or replace these characters."
)
_MOST_WARNINGS = 10


class Damage(NamedTuple):
    """Positions of the texts that are too long, and of those that hold an unknown token."""

    cut: List[int]
    unknown: List[int]


class SideEncoder:
    """Encodes one `side` of the pairs: "source" or "target"."""

    def __init__(self, side: str, tokenizer: TextTokenizer, max_tokens: Optional[int]) -> None:
        self.side = side
        self.limit_key = f"{side}_max_tokens"
        if max_tokens is not None and max_tokens < 2:
            raise InputError(
                f"`{self.limit_key}` is {max_tokens}, but a text needs a token and the end token. "
                "Give 2 or more, or null for no limit."
            )
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self._known_characters: Set[str] = set()
        self._warnings: "Counter[str]" = Counter()

    def encode(self, texts: Sequence[str]) -> List[List[int]]:
        """Ids that end with the end token, cut or not, for texts that a summary has covered."""
        return [self._cut(ids) for ids in self.tokenizer.encode(texts)]

    def encode_and_warn(self, texts: Sequence[str]) -> List[List[int]]:
        """As `encode`, for texts that come from no file."""
        for text in texts:
            if len(text) > RECORD_LIMIT:
                raise too_long(f"The {self.side} {excerpt(text, 40)}")
            # Bytes that a terminal's encoding cannot decode arrive as lone surrogates.
            if SURROGATE.search(text):
                raise InputError(f"The {self.side} {text[:40]!a} is not valid UTF-8. Convert it.")
        rows = self.tokenizer.encode(texts)
        cut, unknown = self._damage_in(rows, range(len(rows)))
        if cut:
            self._warn(
                "cut",
                f"{len(cut)} {self.side}(s) truncated to {self.max_tokens} tokens "
                f"(`{self.limit_key}`), such as {excerpt(texts[cut[0]], 60)}.",
            )
        if unknown:
            characters = excerpt(self.tokenizer.unrepresentable(texts[unknown[0]]), 20)
            self._warn(
                "unknown",
                f"{len(unknown)} {self.side}(s) with text that the tokenizer cannot represent, "
                f"such as {characters}. {UNKNOWN_REMEDY}",
            )
        return [self._cut(ids) for ids in rows]

    def damage(self, texts: Sequence[str]) -> Damage:
        """What encoding would lose. Only texts that are long or have doubtful letters are tried."""
        characters = list(set("".join(texts)) - self._known_characters)
        rows = zip(characters, self.tokenizer.encode(characters))
        doubtful = {character for character, ids in rows if self.tokenizer.unk_id in ids}
        self._known_characters.update(set(characters) - doubtful)
        # A token covers at least a byte, apart from the leading space mark and the end token.
        safe_bytes = self.max_tokens - 2 if self.max_tokens else float("inf")
        suspects = [
            index
            for index, text in enumerate(texts)
            if len(text.encode()) > safe_bytes or (doubtful and not doubtful.isdisjoint(text))
        ]
        return self._damage_in(self.tokenizer.encode([texts[i] for i in suspects]), suspects)

    def _damage_in(self, rows: List[List[int]], positions: Sequence[int]) -> Damage:
        return Damage(
            [position for position, ids in zip(positions, rows) if self._is_too_long(ids)],
            [position for position, ids in zip(positions, rows) if self.tokenizer.unk_id in ids],
        )

    def _is_too_long(self, ids: List[int]) -> bool:
        return self.max_tokens is not None and len(ids) > self.max_tokens

    def _cut(self, ids: List[int]) -> List[int]:
        return ids[: self.max_tokens][:-1] + ids[-1:] if self._is_too_long(ids) else ids

    def _warn(self, kind: str, message: str) -> None:
        self._warnings[kind] += 1
        if self._warnings[kind] < _MOST_WARNINGS:
            logger.warning(message)
        elif self._warnings[kind] == _MOST_WARNINGS:
            logger.warning(f"{message} This is the last warning of its kind.")
