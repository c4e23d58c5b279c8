"""CSV files, TSV files and sheets as streams of rows, and the rule that finds their header."""

import csv
import re
from collections import Counter
from functools import cached_property
from itertools import chain, islice
from typing import Any, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from allennlp_t5heads.data.lines import (
    RECORD_LIMIT,
    bare,
    excerpt,
    extension,
    read_lines,
    stored_lines,
    too_long,
)
from allennlp_t5heads.data.workbooks import (
    WORKBOOK_EXTENSIONS,
    is_workbook,
    sheet_rows,
    uncalculated_cells,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

DELIMITED_EXTENSIONS = (".csv", ".tsv", ".tab")
TABLE_EXTENSIONS = DELIMITED_EXTENSIONS + WORKBOOK_EXTENSIONS
HEADER_ROWS = 10
_SAMPLE_LINES = 100
_EXCEL_HINT = re.compile("sep=[,;\t]+$")  # a first line that names the delimiter
_FENCE = re.compile(r"```\w*")
_QUOTED_CELL = re.compile(r'(?<![^\t])"([^"]*(?:""[^"]*)*)"(?![^\t])')


class Row(NamedTuple):
    line: int
    cells: List[str]  # without the spaces around them
    stored: Any = ""  # the row's text in the file, or a sheet's values

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones that spreadsheets leave at the end."""
        width = len(self.cells)
        while width and not self.cells[width - 1]:
            width -= 1
        return width

    def cell(self, index: int) -> str:
        """Editors strip trailing tabs, so a row may be short."""
        return self.cells[index] if index < len(self.cells) else ""

    def number(self, index: int) -> Any:
        """The cell's value if a sheet stores it as a number or a truth value, and else None."""
        value = self.stored[index] if self.cell(index) and isinstance(self.stored, list) else None
        return value if isinstance(value, (int, float)) else None

    def columns(self, name: str) -> List[int]:
        """The columns that have this name, if the row is a header."""
        wanted = name.strip().casefold()
        return [index for index, cell in enumerate(self.cells) if cell.casefold() == wanted]


class Table:
    """One pass over a file's rows, with a look ahead at the `opening` ones.

    A CSV file's delimiter is the one that reveals a header of `names`, or else regular columns.
    """

    def __init__(
        self,
        path: PathLike,
        encoding: str,
        quoting: Optional[bool],
        names: Sequence[str],
        sheet: Optional[str] = None,
    ) -> None:
        self.path, self.sheet = path, sheet if is_workbook(path) else None
        self.is_csv = extension(path) == ".csv"
        self.delimiter, self.quoted, self.hint = "\t", False, ""
        self.quotes_every_text = False  # as R writes tables
        if is_workbook(path):
            values = enumerate([] if sheet is None else sheet_rows(path, sheet), start=1)
            rows: Iterator[Row] = (Row(n, list(map(_as_cell, row)), row) for n, row in values)
        else:
            rows = map(_without_fence, self._text_rows(encoding, quoting, names))
        self.opening = list(islice(rows, _SAMPLE_LINES))
        self.rows = chain(self.opening, rows)
        filled = [row for row in self.opening if row.width]
        self.has_one_column = usual_width(filled) == 1
        lengths = Counter(len(row.cells) for row in filled)
        self._length = max(lengths, key=lambda length: (lengths[length], -length), default=0)

    @property
    def delimiter_is_punctuation(self) -> bool:
        """Prose has a space after each comma, and a CSV writer does not."""
        split = [row.stored for row in self.opening if len(row.cells) > 1]
        spaced = sum(not re.search(f'{self.delimiter}(?! [^"])', line) for line in split)
        return 2 * spaced > len(split)

    @cached_property
    def _uncalculated(self) -> Set[Tuple[int, int]]:
        return set() if self.sheet is None else uncalculated_cells(self.path, self.sheet)

    def texts(self, row: Row, indices: Sequence[int]) -> List[str]:
        for index in indices:
            if not row.cell(index) and (row.line, index) in self._uncalculated:
                raise InputError(
                    f"{self.path}, line {row.line}: column {index} holds a formula without its "
                    "result. Open the file in a spreadsheet and save it, or store the cell as text."
                )
        return list(map(row.cell, indices))

    def exact_cells(self, row: Row) -> List[Any]:
        """With the spaces around them, or in a sheet with their types."""
        if self.sheet is not None:
            return [None if value == "" else value for value in row.stored]
        if not self.quoted:
            return bare(row.stored).split("\t")
        cell = f'(?: *"([^"]*(?:""[^"]*)*)"|([^{self.delimiter}]*)){self.delimiter}'
        cells = re.findall(cell, bare(row.stored) + self.delimiter)
        return [plain or quoted.replace('""', '"') for quoted, plain in cells]

    def shown(self, row: Row) -> str:
        return excerpt(self.delimiter.join(row.cells))

    def check_width(self, row: Row, width: int, header: Optional[Row]) -> None:
        """Refuse a row whose cells a stray delimiter has moved. A sheet can have none."""
        # A comma in a text may push nothing but an empty last cell over the edge.
        is_long = self.is_csv and row.width > 1 and len(row.cells) > max(self._length, width)
        # Where the header ends in delimiters as the rows do, a column without a name holds notes.
        has_notes = header is not None and len(row.cells) == len(header.cells) == self._length
        if self.sheet is not None or not (is_long or (row.width > width and not has_notes)):
            return
        if not self.quoted:
            remedy = "Remove the stray tab, or set `quoting: true` if such texts are in quotes."
        else:
            remedy = f"Put a text that holds {self.delimiter!r} in double quotes."
            remedy += " Or name the file .txt, if each line is one text." * (width == 1)
        raise InputError(
            f"{self.path}, line {row.line}: the row has {len(row.cells)} columns where the table "
            f"has {width}: {self.shown(row)}. {remedy}"
        )

    def _text_rows(
        self, encoding: str, quoting: Optional[bool], names: Sequence[str]
    ) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        lines = stored_lines(self.path, encoding)
        sample = list(islice(lines, _SAMPLE_LINES))
        if self.is_csv:
            self.delimiter = _choose_delimiter(list(map(bare, sample)), names)
            self.hint = sample.pop(0) if sample and _EXCEL_HINT.match(bare(sample[0])) else ""
        self.quoted = self.is_csv or (self._has_quoting(encoding) if quoting is None else quoting)
        if self.quoted:
            return self._split_quoted(chain(sample, lines))
        return (
            Row(number, [cell.strip() for cell in bare(line).split("\t")], line)
            for number, line in enumerate(chain(sample, lines), start=1)
        )

    def _has_quoting(self, encoding: str) -> bool:
        """Whether a CSV writer added a TSV file's quotes. In most such files they are text."""
        example, has_doubled, has_bare, all_quoted = None, False, False, True
        lengths: Set[int] = set()
        line_lengths: Set[int] = set()
        try:
            for row in self._split_quoted(stored_lines(self.path, encoding)):
                text = bare(row.stored)
                quoted, rest = _QUOTED_CELL.findall(text), _QUOTED_CELL.sub("", text)
                example = example or (row if quoted else None)
                has_doubled |= any('"' in cell for cell in quoted)
                has_bare |= '"' in rest
                all_quoted &= not re.sub(r"[-+.\d\s]|NA", "", rest)
                if row.width:
                    lengths.add(len(row.cells))
                    line_lengths.update(line.count("\t") + 1 for line in text.split("\n"))
        except InputError:
            return False  # no writer leaves a quote open
        self.quotes_every_text = all_quoted and example is not None
        if example is None or has_doubled or all_quoted:
            return example is not None
        if has_bare or len(lengths) != len(line_lengths):
            return len(lengths) < len(line_lengths)  # the reading that has regular rows
        raise InputError(
            f"{self.path}, line {example.line}: a cell of {excerpt(bare(example.stored))} is in "
            "double quotes. Set `quoting` (--quoting) to true if a spreadsheet added them, or to "
            "false if they are text."
        )

    def _split_quoted(self, lines: Iterable[str]) -> Iterator[Row]:
        first_line, size = 1 + bool(self.hint), 0
        stored: List[str] = []

        def limited_lines() -> Iterator[str]:
            nonlocal size
            for line in lines:
                stored.append(line)
                size += len(bare(line)) + 1
                if size > RECORD_LIMIT + 1:
                    raise too_long(f"{self.path}, line {first_line} (is a quote left open?)")
                yield bare(line) + "\n"

        # Strict, or a quote left open would swallow the rows after it.
        reader = csv.reader(
            limited_lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                yield Row(first_line, [cell.strip() for cell in cells], "".join(stored))
                first_line, size = first_line + len(stored), 0
                stored.clear()
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {first_line}: the row's quoting is broken ({error}). Close the "
                'quote, and write a quote within a quoted cell as "". In a .tsv file, `quoting: '
                "false` makes quotes ordinary text."
            ) from None


def _without_fence(row: Row) -> Row:
    """A table that was copied from a chat or a README may stand in a code fence."""
    return row._replace(cells=[]) if len(row.cells) == 1 and _FENCE.fullmatch(row.cells[0]) else row


def _as_cell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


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
