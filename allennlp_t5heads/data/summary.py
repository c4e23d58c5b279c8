"""The summary of a data path: what was read, skipped, truncated or lost to the vocabulary."""

import logging
import os
from typing import Dict, List, Optional, Sequence, Tuple

from allennlp_t5heads.data.encoding import Encoded, SideEncoder
from allennlp_t5heads.data.findings import Findings, Lines
from allennlp_t5heads.data.lines import excerpt
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.tokenization import add_tokens_remedy

logger = logging.getLogger(__name__)

_CHARACTERS_SHOWN = 20


class Summary(Findings):
    """Counts over the pairs of one part. As a string, it is the message for the user."""

    def __init__(
        self, name: Optional[str], paths: Sequence[str], sources: SideEncoder, targets: SideEncoder
    ) -> None:
        super().__init__()
        self.title = ("" if name is None else f"{name}: ") + ", ".join(paths)
        self.pairs = 0
        self.notes: List[str] = []
        self._sources, self._targets = sources, targets
        self._cut = {sources: Lines(), targets: Lines()}
        self._unknown, self._changed, self._example = Lines(), Lines(), ""
        # The characters that need a token, in sources and in targets.
        self._unread: Dict[str, None] = {}
        self._unwritten: Dict[str, None] = {}

    def add_source(self, text: str, row: Encoded, pair: Pair) -> None:
        if row.was_cut:
            self._cut[self._sources].add(pair.path, pair.line)
        if self._sources.tokenizer.unk_id in row.ids:
            self._unknown.add(pair.path, pair.line)
            if self._unknown.count <= 100 and len(self._unread) <= _CHARACTERS_SHOWN:
                self._unread.update(dict.fromkeys(self._sources.unknown_characters(text)))

    def add_targets(self, rows: Sequence[Tuple[Pair, Encoded]]) -> None:
        """Also counts those that do not come back from their tokens as they were written."""
        texts = [pair.references[0] for pair, _ in rows]
        for (pair, row), text, change in zip(rows, texts, self._targets.tokenizer.changes(texts)):
            if row.was_cut:
                self._cut[self._targets].add(pair.path, pair.line)
            if change is not None:
                self._changed.add(pair.path, pair.line)
                self._unwritten.update(dict.fromkeys(change.cure))
                self._example = self._example or _difference(text.strip(), change.text)

    @property
    def problems(self) -> List[str]:
        found = []

        def note(lines: Lines, what: str, remedy: str = "") -> None:
            if lines.count:
                found.append(f"{what}: {lines.show(len(self.groups) > 1)}. {remedy}".rstrip())

        for reason, lines in self.skipped.items():
            note(lines, f"Skipped {lines.count:,} with {reason}")
        note(
            self.joined,
            f"{self.joined.count:,} row(s) repeat a source that has several targets, and are "
            "scored with its first row as one example",
            "`group_by_source: false` scores each row by itself.",
        )
        for encoder, lines in self._cut.items():
            what = f"{lines.count:,} {encoder.side}(s) truncated to {encoder.max_tokens} tokens"
            note(
                lines, f"{what}, end token kept", f"Raise `{encoder.limit_key}` to keep them whole."
            )
        note(
            self._unknown,
            f"{self._unknown.count:,} source(s) with text that the tokenizer cannot represent "
            f"({excerpt(''.join(self._unread), _CHARACTERS_SHOWN)} become the unknown token)",
        )
        what = "target(s) that the tokenizer changes, so that the model cannot learn to write them"
        note(self._changed, f"{self._changed.count:,} {what}", self._example)
        if self._unread or self._unwritten:
            files = list(dict.fromkeys(name for group in self.groups for name in group))
            # The targets' own characters are exact, as they include those of labels and of JSON.
            is_exact = not self._unread and len(self._unwritten) <= _CHARACTERS_SHOWN
            lost, model = "".join(self._unwritten), self._targets.model_name
            found.append(add_tokens_remedy(model, lost, [] if is_exact else files))
        return found

    def log(self, drawn: int) -> None:
        """`drawn` is how many pairs an epoch takes from this part."""
        if drawn != self.pairs:
            self.notes.append(f"Mixing draws {drawn:,} pairs from it in each epoch.")
        logger.log(logging.WARNING if self.problems else logging.INFO, self)

    def __str__(self) -> str:
        skipped = sum(lines.count for lines in self.skipped.values())
        truncated = sum(lines.count for lines in self._cut.values())
        counts = f"{self.pairs:,} pairs read, {skipped:,} skipped, {truncated:,} texts truncated."
        details = filter(None, [self.layout, *self.notes, *self.problems])
        return "\n  ".join([f"{self.title}: {counts}", *details])


def _difference(text: str, back: str) -> str:
    start = max(len(os.path.commonprefix([text, back])) - 20, 0)
    return f"{excerpt(text[start:], 50)} comes back as {excerpt(back[start:], 50)}."
