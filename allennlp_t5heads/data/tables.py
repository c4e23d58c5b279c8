"""TSV and CSV files as streams of rows, and the rule that finds their header."""

import csv
import re
from collections import Counter
from itertools import chain, islice
from typing import Iterable, Iterator, List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.lines import RECORD_LIMIT, extension, read_lines, too_long
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

TABLE_EXTENSIONS = (".tsv", ".tab", ".csv")
HEADER_ROWS = 10
_SAMPLE_LINES = 100
_EXCEL_HINT = re.compile("sep=[,;\t]+$")  # a first line that names the delimiter
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


class Row(NamedTuple):
    line: int
    cells: List[str]  # without the spaces around them

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones that spreadsheets leave at the end."""
        width = len(self.cells)
        while width and not self.cells[width - 1]:
            width -= 1
        return width

    @property
    def looks_quoted(self) -> bool:
        """Whether a cell is in CSV-style quotes, or the row breaks off inside such a cell."""
        if len(self.cells) == 1 and self.cells[0].startswith('"') and self.cells[0].count('"') % 2:
            return True
        return any(map(_QUOTED_CELL.fullmatch, self.cells))

    def columns(self, name: str) -> List[int]:
        """The columns that have this name, if the row is a header."""
        wanted = name.strip().casefold()
        return [index for index, cell in enumerate(self.cells) if cell.casefold() == wanted]


class Table:
    """One pass over a file's rows, with a look ahead at the `opening` ones.

    A CSV file's delimiter is the one that reveals a header of `names`, or else regular columns.
    """

    def __init__(self, path: PathLike, encoding: str, quoting: bool, names: Sequence[str]) -> None:
        self.path = path
        self.is_csv = extension(path) == ".csv"
        self.quoted = quoting or self.is_csv
        lines = read_lines(path, encoding)
        sample = list(islice(lines, _SAMPLE_LINES))
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        self.delimiter = _choose_delimiter(sample, names) if self.is_csv else "\t"
        # Prose has a space after each comma, and a CSV writer does not.
        split = [line for line in sample if self.delimiter in line]
        spaced = sum(not re.search(f"{self.delimiter}(?! )", line) for line in split)
        self.delimiter_is_punctuation = 2 * spaced > len(split)
        rows = self._split(chain(sample, lines))
        if self.is_csv and sample and _EXCEL_HINT.match(sample[0]):
            next(rows)
        self.opening = list(islice(rows, _SAMPLE_LINES))
        self.rows = chain(self.opening, rows)

    def _split(self, lines: Iterable[str]) -> Iterator[Row]:
        if self.quoted:
            yield from self._split_quoted(lines)
        else:
            for number, line in enumerate(lines, start=1):
                yield Row(number, [cell.strip() for cell in line.split("\t")])

    def _split_quoted(self, lines: Iterable[str]) -> Iterator[Row]:
        first_line, size = 1, 0

        def limited_lines() -> Iterator[str]:
            nonlocal size
            for line in lines:
                size += len(line) + 1
                if size > RECORD_LIMIT + 1:
                    raise too_long(f"{self.path}, line {first_line} (is a quote left open?)")
                yield line + "\n"

        # Strict, or a quote left open would swallow the rows after it.
        reader = csv.reader(
            limited_lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                yield Row(first_line, [cell.strip() for cell in cells])
                first_line, size = reader.line_num + 1, 0
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {first_line}: the row's quoting is broken ({error}). Close the "
                'quote, and write a quote within a quoted cell as "". In a .tsv file without '
                "`quoting`, quotes are ordinary text."
            ) from None


def is_table(path: PathLike, encoding: str) -> bool:
    """Whether a file is named as a table, or most of its opening lines have a tab amid text."""
    if extension(path) in TABLE_EXTENSIONS:
        return True
    lines = [line for line in islice(read_lines(path, encoding), _SAMPLE_LINES) if line.strip()]
    return 2 * sum("\t" in line.strip() for line in lines) > len(lines)


def find_header(rows: Sequence[Row], names: Sequence[str]) -> Optional[Row]:
    """The first of the opening rows that holds all of `names`."""
    for row in rows[:HEADER_ROWS]:
        if names and all(row.columns(name) for name in names):
            return row
    return None


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest width of the rows that are not blank; two wins a tie."""
    counts = Counter(row.width for row in rows if row.width)
    return max(counts, key=lambda width: (counts[width], width == 2, width), default=0)


def _choose_delimiter(sample: List[str], names: Sequence[str]) -> str:
    def evidence(delimiter: str) -> tuple:
        lines = (line.replace("\r", " ").replace("\0", " ") + "\n" for line in sample)
        rows: List[Row] = []
        try:
            for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
                rows.append(Row(0, [cell.strip() for cell in cells]))
        except csv.Error:  # an oversized cell, which the real pass will report
            pass
        header = find_header(rows, names) or find_header(rows, names[:1])
        lengths = Counter(len(row.cells) for row in rows if row.width)
        length, regular_rows = lengths.most_common(1)[0] if lengths else (0, 0)
        if length < 2:
            return (header is not None, 0, False, delimiter == ",")
        # Prose has commas, but rarely a semicolon in every row: a comma loses a tie.
        return (header is not None, regular_rows, length == 2, delimiter != ",")

    return max(",;\t", key=evidence)
