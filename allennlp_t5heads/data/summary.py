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


class Summary:
    """Counts over the pairs of one part. As a string, it is the message for the user."""

    def __init__(
        self, name: Optional[str], paths: Sequence[str], sources: SideEncoder, targets: SideEncoder
    ) -> None:
        self.title = ("" if name is None else f"{name}: ") + ", ".join(paths)
        self.findings = Findings()
        self.pairs = 0
        self.notes: List[str] = []
        self.sides = [SideSummary(sources), SideSummary(targets)]

    @property
    def problems(self) -> List[str]:
        findings, found = self.findings, []

        def note(lines: Lines, what: str, remedy: str = "") -> None:
            if lines.count:
                found.append(f"{what}: {lines.show(len(findings.groups) > 1)}. {remedy}".rstrip())

        for reason, lines in findings.skipped.items():
            note(lines, f"Skipped {lines.count:,} with {reason}")
        note(
            findings.joined,
            f"{findings.joined.count:,} row(s) repeat a source that has several targets, and are "
            "scored with its first row as one example",
            "`group_by_source: false` scores each row by itself.",
        )
        for side in self.sides:
            encoder = side.encoder
            note(
                side.cut,
                f"{side.cut.count:,} {encoder.side}(s) truncated to {encoder.max_tokens} tokens, "
                "end token kept",
                f"Raise `{encoder.limit_key}` to keep them whole.",
            )
        sources, targets = self.sides
        targets.check_waiting()
        note(
            sources.damaged,
            f"{sources.damaged.count:,} source(s) with text that the tokenizer cannot represent "
            f"({excerpt(''.join(sources.lost), _CHARACTERS_SHOWN)} become the unknown token)",
        )
        note(
            targets.damaged,
            f"{targets.damaged.count:,} target(s) that the tokenizer changes, so that the model "
            "cannot learn to write them",
            targets.example,
        )
        if sources.lost or targets.lost:
            files = list(dict.fromkeys(name for group in findings.groups for name in group))
            # The targets' own characters are exact, as they include those of labels and of JSON.
            is_exact = not sources.lost and len(targets.lost) <= _CHARACTERS_SHOWN
            lost, model = "".join(targets.lost), targets.encoder.model_name
            found.append(add_tokens_remedy(model, lost, [] if is_exact else files))
        return found

    def log(self, drawn: int) -> None:
        """`drawn` is how many pairs an epoch takes from this part."""
        if drawn != self.pairs:
            self.notes.append(f"Mixing draws {drawn:,} pairs from it in each epoch.")
        logger.log(logging.WARNING if self.problems else logging.INFO, self)

    def __str__(self) -> str:
        skipped = sum(lines.count for lines in self.findings.skipped.values())
        truncated = sum(side.cut.count for side in self.sides)
        counts = f"{self.pairs:,} pairs read, {skipped:,} skipped, {truncated:,} texts truncated."
        details = filter(None, [self.findings.layout, *self.notes, *self.problems])
        return "\n  ".join([f"{self.title}: {counts}", *details])


class SideSummary:
    """What encoding lost of the sources, or of the targets."""

    def __init__(self, encoder: SideEncoder) -> None:
        self.encoder = encoder
        self.cut, self.damaged = Lines(), Lines()
        self.lost: Dict[str, None] = {}  # characters that need a token
        self.example = ""
        self._waiting: List[Tuple[str, str, int]] = []  # targets, to be checked in one call

    def add(self, text: str, row: Encoded, pair: Pair) -> None:
        if row.was_cut:
            self.cut.add(pair.path, pair.line)
        if self.encoder.side == "target":
            self._waiting.append((text, pair.path, pair.line))
            if len(self._waiting) == 256 or row.was_cut:
                self.check_waiting()
        elif self.encoder.tokenizer.unk_id in row.ids:
            self.damaged.add(pair.path, pair.line)
            if self.damaged.count <= 100 and len(self.lost) <= _CHARACTERS_SHOWN:
                self.lost.update(dict.fromkeys(self.encoder.unknown_characters(text)))

    def check_waiting(self) -> None:
        """Count the targets that do not come back from their tokens as they were written."""
        waiting, self._waiting = self._waiting, []
        changes = self.encoder.tokenizer.changes([text for text, _, _ in waiting])
        for (text, path, line), change in zip(waiting, changes):
            if change is not None:
                self.damaged.add(path, line)
                self.lost.update(dict.fromkeys(change.cure))
                self.example = self.example or _difference(text.strip(), change.text)


def _difference(text: str, back: str) -> str:
    start = max(len(os.path.commonprefix([text, back])) - 20, 0)
    return f"{excerpt(text[start:], 50)} comes back as {excerpt(back[start:], 50)}."
