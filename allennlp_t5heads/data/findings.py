"""What reading showed about a user's files, for the summary."""

from collections import defaultdict
from typing import DefaultDict, List, Tuple


class Lines:
    """How many lines something happened on, and the first few of them."""

    def __init__(self) -> None:
        self.count = 0
        self.first: List[Tuple[str, int]] = []

    def add(self, path: str, line: int) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append((path, line))

    def show(self, with_files: bool) -> str:
        more = " and more" if self.count > len(self.first) else ""
        if with_files:
            return ", ".join(f"{path} line {line}" for path, line in self.first) + more
        numbers = ", ".join(str(line) for _, line in self.first)
        return f"line {numbers}" if self.count == 1 else f"lines {numbers}{more}"


class Findings:
    def __init__(self) -> None:
        self.groups: List[List[str]] = []  # each data file, or each source file with its targets
        self.layout = ""  # how the first file was understood
        self.skipped: DefaultDict[str, Lines] = defaultdict(Lines)  # by reason
        self.joined = Lines()  # to an earlier row of the same source
