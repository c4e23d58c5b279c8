"""An output as tokens that each have their piece of its text, up to a stop sequence."""

import codecs
import re
from collections import deque
from typing import Deque, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from allennlp_t5heads.decoding.alternatives import Likeliest

END, LENGTH, STOP = "end", "length", "stop"  # why an output has finished

_SPACES = re.compile(r"\s*")


class Token(NamedTuple):
    id: int
    log_prob: Optional[float]
    likeliest: Likeliest
    text: str = ""
    offset: int = 0


class Transcript:
    """The pieces join to the text that `predict` gives, and a piece once given never changes."""

    def __init__(
        self, spellings: Sequence[bytes], end: int, stops: Sequence[str], keeps_stop: bool
    ) -> None:
        self._spellings, self._end = spellings, end
        self._stops, self._keeps_stop = stops, keeps_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._pending: Deque[Tuple[Token, str]] = deque()
        self._place = 0  # in the text, where the next piece begins
        self.tokens: List[Token] = []
        # The count of `tokens` and why they ended, as one value that another thread may read.
        self.progress: Tuple[int, Optional[str]] = (0, None)

    @property
    def finish(self) -> Optional[str]:
        return self.progress[1]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    def read(self, tokens: Iterable[Token], text: str, finish: Optional[str]) -> None:
        """Takes the new `tokens`, and all of the `text` that is certain."""
        for token in tokens:
            spelling = self._decoder.decode(self._spellings[token.id])
            self._pending.append((token, spelling.strip() or spelling))
        if not self._pending:
            return
        last = shown = len(text)
        starts = ((text.find(stop, self._place), stop) for stop in self._stops)
        found = [(start + len(stop), start) for start, stop in starts if start >= 0]
        if found:
            finish, (last, start) = STOP, min(found)
            shown = last if self._keeps_stop else start
        elif finish is None:
            shown -= self._begun_stop(text)
        while self._pending:
            end = self._end_of(*self._pending[0], text)
            if finish is None and (end is None or end > shown):
                break
            token, end = self._pending.popleft()[0], end or self._place
            if finish and (not self._pending or (finish == STOP and end >= last)):
                end = last
                self._pending.clear()
            piece = text[self._place : min(end, shown)]
            self.tokens.append(token._replace(text=piece, offset=min(self._place, shown)))
            self._place = end
        self.progress = len(self.tokens), finish

    def _end_of(self, token: Token, spelling: str, text: str) -> Optional[int]:
        """None if the text does not show the token, or not yet."""
        if token.id == self._end:  # It takes the gap after a document's sentence.
            return _SPACES.match(text, self._place).end()  # type: ignore[union-attr]
        if spelling.isspace() and self._place < len(text):
            return self._place + len(spelling) * text.startswith(spelling, self._place)
        start = text.find(spelling, self._place)
        return None if start < 0 else start + len(spelling)

    def _begun_stop(self, text: str) -> int:
        """How much of the text's end may turn out to be a stop sequence."""
        starts = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
        return max((len(start) for start in starts if text.endswith(start)), default=0)
