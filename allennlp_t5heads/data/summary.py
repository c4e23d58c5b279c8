"""The summary of a data file: what was read, skipped, truncated or lost to the vocabulary."""

import atexit
import hashlib
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Dict, List, Sequence

from allennlp_t5heads.data.encoding import UNKNOWN_REMEDY, SideEncoder
from allennlp_t5heads.data.lines import excerpt
from allennlp_t5heads.data.pairs import Findings, Lines, Pair

logger = logging.getLogger(__name__)

_LEDGER_VARIABLE = "ALLENNLP_T5HEADS_SUMMARIES"
_CHARACTERS_SHOWN = 20


class Summary:
    """Counts over the pairs of one data path, logged as one message."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.findings = Findings()
        self._pairs = 0
        self._sides: Dict[str, _SideSummary] = {}

    def add(self, pairs: Sequence[Pair]) -> None:
        self._pairs += len(pairs)

    def check(self, encoder: SideEncoder, texts: Sequence[str], pairs: Sequence[Pair]) -> None:
        """Note what `encoder` loses of `texts`, which are one side of `pairs`."""
        self._sides.setdefault(encoder.side, _SideSummary(encoder)).check(texts, pairs)

    def log(self) -> None:
        findings, sides = self.findings, self._sides.values()
        problems = [
            f"Skipped {lines.count:,} with {reason}: {lines}."
            for reason, lines in findings.skipped.items()
        ]
        problems += [problem for side in sides for problem in side.problems()]
        if any(side.unknown.count for side in sides):
            problems.append(UNKNOWN_REMEDY)
        if findings.quoted.count:
            problems.append(
                f"A cell is in double quotes, which are kept as text: {findings.quoted}. "
                "If a spreadsheet or a CSV writer added them, set the reader's `quoting: true`."
            )
        skipped = sum(lines.count for lines in findings.skipped.values())
        truncated = sum(side.cut.count for side in sides)
        counts = f"{self._pairs:,} pairs read, {skipped:,} skipped, {truncated:,} texts truncated."
        details = filter(None, [findings.layout, *problems])
        level = logging.WARNING if problems else logging.INFO
        logger.log(level, "\n  ".join([f"{self.path}: {counts}", *details]))


class _SideSummary:
    def __init__(self, encoder: SideEncoder) -> None:
        self.encoder = encoder
        self.cut, self.unknown = Lines(), Lines()
        self._characters: Dict[str, None] = {}

    def check(self, texts: Sequence[str], pairs: Sequence[Pair]) -> None:
        damage = self.encoder.damage(texts)
        for index in damage.cut:
            self.cut.add(pairs[index].line)
        for index in damage.unknown:
            self.unknown.add(pairs[index].line)
            if self.unknown.count <= 100 and len(self._characters) <= _CHARACTERS_SHOWN:
                found = self.encoder.tokenizer.unrepresentable(texts[index])
                self._characters.update(dict.fromkeys(found))

    def problems(self) -> List[str]:
        side, found = self.encoder.side, []
        if self.cut.count:
            found.append(
                f"{self.cut.count:,} {side}(s) truncated to {self.encoder.max_tokens} tokens, end "
                f"token kept: {self.cut}. Raise `{self.encoder.limit_key}` to keep them whole."
            )
        if self.unknown.count:
            characters = excerpt("".join(self._characters), _CHARACTERS_SHOWN)
            found.append(
                f"{self.unknown.count:,} {side}(s) with text that the tokenizer cannot represent "
                f"({characters} become the unknown token): {self.unknown}."
            )
        return found


class Ledger:
    """The summaries that are done, known to this process and to those that it starts.

    Loader workers are new processes in each epoch, and distributed ranks read again what their
    parent read, so memory will not do. Entries are files in a folder that the environment names.
    """

    def __init__(self) -> None:
        if not os.path.isdir(os.environ.get(_LEDGER_VARIABLE, "")):
            os.environ[_LEDGER_VARIABLE] = folder = tempfile.mkdtemp(prefix="t5heads-summaries-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        self._folder = Path(os.environ[_LEDGER_VARIABLE])

    def __contains__(self, key: object) -> bool:
        return self._entry(key).exists()

    def add(self, key: object) -> None:
        self._folder.mkdir(exist_ok=True)  # a cleaner may remove it during a long run
        self._entry(key).touch()

    def _entry(self, key: object) -> Path:
        return self._folder / hashlib.sha256(ascii(key).encode()).hexdigest()
