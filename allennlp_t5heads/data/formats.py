"""How a user's files are laid out, and the entries that they hold, whatever their format."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from allennlp_t5heads.data import workbooks
from allennlp_t5heads.data.findings import Findings
from allennlp_t5heads.data.headers import Columns, checked_header, find_columns, is_plain
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, excerpt, extension, read_lines
from allennlp_t5heads.data.paths import file_groups
from allennlp_t5heads.data.records import (
    RECORD_EXTENSIONS,
    Cells,
    ClassNumber,
    FieldName,
    missing_field,
    number_at,
    read_records,
    targets_at,
    texts_at,
    unused_name,
)
from allennlp_t5heads.data.tables import TABLE_EXTENSIONS, Row, Table, is_table
from allennlp_t5heads.errors import InputError


class Entry(NamedTuple):
    """A row, a record or a line of a file."""

    values: List[str]  # the text of each field that was asked for, or else the one source
    targets: List[str]  # none of them blank
    record: Dict[str, Any]  # every field by name; empty where a file has no names
    path: str = ""
    line: int = 0
    is_whole: bool = False  # `values` is one undivided text, in place of the fields
    used: Sequence[str] = ()  # the keys of `record` that `values` came from
    part: Optional[str] = None  # for a `Route` to set
    number: Any = None  # the first target, if the file stores it as a number

    @property
    def is_blank(self) -> bool:
        return not "".join(self.values).strip()

    @property
    def others(self) -> Dict[str, Any]:
        """The fields beside the source's, as plain JSON values: dates and the like become text."""
        others = {key: value for key, value in self.record.items() if key not in self.used}
        return json.loads(json.dumps(others, default=str), parse_constant=lambda name: None)

    @property
    def place(self) -> str:
        return place_of(self.path, self.line)


Route = Callable[[Dict[str, Any], str, int], Entry]  # from a record that names its "part"


@dataclass(frozen=True)
class FileFormat:
    """Where the texts are in a user's files. A field that is None or empty was not named."""

    source_field: Optional[FieldName] = None
    target_fields: Sequence[FieldName] = ()
    source_suffix: Optional[str] = None
    target_suffixes: Sequence[str] = ()
    encoding: str = DEFAULT_ENCODING
    quoting: Optional[bool] = None
    sheet: Optional[str] = None
    no_answer: Optional[str] = "unanswerable"  # None skips a question that has no answer
    labels: Sequence[str] = ()  # as the data stores them; a number is spelt as it is here
    # For a table that is not known to be a data set, so that any of its columns may be meant:
    strict: bool = False  # a first row is data only if it reads like data
    fields_required: bool = False  # nothing stands in for the `source_field`

    def __post_init__(self) -> None:
        for name in ["source" if self.source_field is None else self.source_field, *self._targets]:
            if not (name.strip() if isinstance(name, str) else type(name) is int and name >= 0):
                raise InputError(
                    f"`source_field` or `target_field` is {name!r}. Give a column's name, its "
                    'number from 0, or a JSON path such as "translation.en".'
                )
        if self.source_suffix is None and self.target_suffixes:
            raise InputError("`target_suffix` is set, so the reader needs `source_suffix` too.")

    def read(
        self,
        path: str,
        fields: Sequence[str] = (),
        findings: Optional[Findings] = None,
        needs_targets: bool = True,
        every_row: bool = False,
        route: Optional[Route] = None,
    ) -> Iterator[Entry]:
        """Stream the entries of a file, stem or pattern. `fields` are a template's.

        Incomplete ones are left out and noted in `findings`, unless prediction wants `every_row`.
        """
        findings = findings or Findings()
        for files in file_groups(path, self.source_suffix, self.target_suffixes):
            findings.groups.append(files)
            kept = 0
            for entry in self._entries(files, fields, findings, needs_targets, every_row, route):
                if every_row or (not entry.is_blank and (entry.targets or not needs_targets)):
                    kept += 1
                    yield entry
                elif entry.targets or not entry.is_blank:
                    reason = "an empty source" if entry.is_blank else "an empty target"
                    findings.skipped[reason].add(entry.path, entry.line)
            if not kept and not every_row:
                wanted = "a source and a target" if needs_targets else "a text"
                raise InputError(f"{files[0]} is empty, or none of its rows has {wanted}.")

    def entry(
        self,
        record: Any,
        fields: Sequence[str] = (),
        path: str = "",
        line: int = 0,
        needs_targets: bool = False,
    ) -> Entry:
        """The entry of a JSON object."""
        place, names = place_of(path, line), self._sources(fields) or ["source"]
        found = [texts_at(record, name, place) for name in names]
        is_whole = not needs_targets and not any(texts is not None for texts in found)
        if is_whole and self._source_serves(record, names):
            names, found = ["source"], [texts_at(record, "source", place)]
        if None in found or not isinstance(record, dict):
            key = "source_template" if fields else "source_field"
            raise missing_field(
                record, key, names[found.index(None) if None in found else 0], place
            )
        values = [" ".join(texts or []) for texts in found]
        used = [str(name) if str(name) in record else str(name).split(".")[0] for name in names]
        used = list(map(record.spelling, used)) if isinstance(record, Cells) else used
        targets = self._targets_in(record, place, needs_targets)
        number = number_at(record, self._targets[0])
        return Entry(values, targets, record, path, line, is_whole, used, number=number)

    def open_table(
        self,
        path: str,
        fields: Sequence[str] = (),
        needs_targets: bool = False,
        by_part: bool = False,
    ) -> Tuple[Table, Columns]:
        """A table and its columns. If it is read `by_part` and names parts, it has no sources."""
        sources = self._sources(fields)
        names = [n for n in (*(sources or ["source"]), *self._targets) if isinstance(n, str)]

        def opened(sheet: Optional[str]) -> Tuple[Table, Columns]:
            table = Table(path, self.encoding, self.quoting, names, sheet)
            header = checked_header(table, ["part"]) if by_part else None
            if header is not None and header.width > 1:
                return table, Columns([], [], header.width, header)
            how = needs_targets, self.strict, self.fields_required
            return table, find_columns(table, sources, self.target_fields, *how)

        sheets = workbooks.sheet_names(path) if workbooks.is_workbook(path) else []
        if self.sheet is not None or len(sheets) < 2:
            return opened(next(iter(sheets), None) if self.sheet is None else self.sheet)
        tables, problems = [], []
        for sheet in sheets:
            try:
                tables.append(opened(sheet))
            except InputError as error:
                problems.append(f"\n  In {sheet!r}: {error.message}")
        # A sheet of notes is no table of sources, but two such tables may be training and test.
        headed = [(table, columns) for table, columns in tables if columns.header]
        if len(headed) == 1:
            return headed[0]
        raise InputError(
            f"{path} has the sheets {', '.join(map(repr, sheets))}. Name one in `sheet` (--sheet)."
            + "".join([] if headed else problems[:3])
        )

    @property
    def _targets(self) -> Sequence[FieldName]:
        return self.target_fields or ["target"]

    def _sources(self, fields: Sequence[str]) -> List[FieldName]:
        if fields:
            return [int(name) if name.isdecimal() else name for name in fields]
        return [] if self.source_field is None else [self.source_field]

    def _source_serves(self, record: Any, names: Sequence[FieldName]) -> bool:
        """Whether the key "source" is the whole input. Beside a text, it may be its origin."""
        if self.fields_required or not isinstance(record, dict) or "source" not in record:
            return False
        texts = [key for key, value in record.items() if isinstance(value, str)]
        # A text that stands for several fields must show the template's form anyway.
        return len(set(names)) > 1 or is_plain([str(k) for k in texts if k not in self._targets])

    def _targets_in(self, record: Dict[str, Any], place: str, needed: bool) -> List[str]:
        names = list(self._targets)
        if names == ["target"] and "answers" in record and "target" not in record:
            names = ["answers"]  # as in SQuAD
        try:
            found = [targets_at(record, name, place, self.no_answer) for name in names]
        except InputError:
            if needed:
                raise
            return []  # here it is just another key of the record
        if found[0] is None and needed:
            raise missing_field(record, "target_field", names[0], place)
        return self._spelt([target for targets in found for target in targets or []])

    def spelling(self, target: Any) -> str:
        """A target as text. One gap in a column makes pandas store its labels as 1.0."""
        text = str(target)
        if isinstance(target, ClassNumber):  # Its name may be another class's number.
            is_named = text not in self.labels or set(self.labels) <= set(target.names)
            return target.name if is_named else text
        same = (label for label in self.labels if _same_number(label, text))
        return text if text in self.labels else next(same, text)

    def _spelt(self, targets: Sequence[Any]) -> List[str]:
        return [text for text in map(self.spelling, targets) if text.strip()]

    def _entries(
        self,
        files: List[str],
        fields: Sequence[str],
        findings: Findings,
        needs_targets: bool,
        every_row: bool,
        route: Optional[Route],
    ) -> Iterator[Entry]:
        def from_record(record: Any, line: int) -> Entry:
            if record is None:
                return Entry([""], [], {}, path, line, is_whole=True)
            if route and isinstance(record, dict) and record.get("part") not in (None, ""):
                return route(record, path, line)
            return self.entry(record, fields, path, line, needs_targets)

        path, kind, suffix = files[0], extension(files[0]), self.source_suffix
        if suffix is not None and path.endswith((suffix, suffix + ".gz")):
            if needs_targets and len(files) == 1:
                raise InputError(f"{path} has no targets: set the reader's `target_suffix`.")
            yield from self._lines(files if needs_targets else list(filter(os.path.isfile, files)))
        elif kind in RECORD_EXTENSIONS:
            # Records may differ in how many references they have, but a name in none is misspelt.
            unseen = list(self.target_fields[1:] if needs_targets else ())
            for line, record in read_records(path, self.encoding):
                yield from_record(record, line)
                unseen = [n for n in unseen if targets_at(record, n, path, None) is None]
            if unseen:
                raise InputError(f'{path}: no record has the "{unseen[0]}" of `target_field`.')
        elif (
            needs_targets
            or kind in TABLE_EXTENSIONS
            or (every_row and is_table(path, self.encoding))
        ):
            table, columns = self.open_table(path, fields, needs_targets, by_part=bool(route))
            header = columns.header
            for row in table.rows:
                if header is not None and row.line <= header.line:
                    continue
                if header is not None and row.cells == header.cells:
                    findings.skipped["the header again"].add(path, row.line)
                    row = Row(row.line, [])
                table.check_width(row, columns.width, header)
                if columns.sources:
                    entry = self._row_entry(table, columns, row)
                else:
                    entry = from_record(_cells(header, row) if row.width else None, row.line)
                if not entry.is_blank and not findings.layout:
                    findings.layout = _layout(table, columns, entry)
                yield entry
        else:
            findings.layout = findings.layout or "Read as plain text, one source a line."
            yield from self._lines(files)

    def _row_entry(self, table: Table, columns: Columns, row: Row) -> Entry:
        values = table.texts(row, columns.sources)
        targets = self._spelt(table.texts(row, columns.targets))
        if columns.header is None and targets and not any(values) and table.has_one_column:
            raise InputError(
                f"{table.path}, line {row.line}: the text {excerpt(targets[0])} is not in the "
                "sources' column. Remove the tab before it, or set `source_field`."
            )
        header = columns.header
        used = [header.cell(index) for index in columns.sources] if header else []
        place, number = (str(table.path), row.line), next(map(row.number, columns.targets), None)
        return Entry(
            values, targets, _cells(header, row), *place, columns.is_whole, used, None, number
        )

    def _lines(self, files: List[str]) -> Iterator[Entry]:
        """Line n of each file: a source, and its targets."""
        streams = [read_lines(name, self.encoding) for name in files]
        for number, lines in enumerate(zip_longest(*streams), start=1):
            # Blank lines past the end of the other file cannot have shifted anything.
            if None in lines and any(line and line.strip() for line in lines):
                counts = (sum(1 for _ in read_lines(name, self.encoding)) for name in files)
                sizes = " and ".join(f"{name} has {n:,} lines" for name, n in zip(files, counts))
                raise InputError(f"{sizes}. Parallel files must match line for line.")
            if lines[0] is not None:
                targets = self._spelt(list(filter(None, lines[1:])))
                yield Entry([lines[0]], targets, {}, files[0], number, is_whole=True)


def _cells(header: Optional[Row], row: Row) -> Cells:
    cells: Dict[str, Any] = {}
    for index, name in enumerate(header.cells if header else ()):
        if name:
            number, name = row.number(index), unused_name(name, cells) if name in cells else name
            cells[name] = row.cell(index) if number is None else number
    return Cells(cells)


def _layout(table: Table, columns: Columns, first: Entry) -> str:
    """How a table was understood, for the summary."""
    shown = " -> ".join(map(excerpt, [" | ".join(first.values), *first.targets]))
    header = f"The header is line {columns.header.line}" if columns.header else "There is no header"
    sheet = "" if table.sheet is None else f" in the sheet {table.sheet!r}"
    is_inferred = table.quoted and not table.is_csv
    quotes = " Cells are in CSV-style quotes, which `quoting: false` would keep." * is_inferred
    return f"{header}{sheet}, and line {first.line} is read as {shown}.{quotes}"


def _same_number(first: str, second: str) -> bool:
    with suppress(ValueError):
        return float(first) == float(second)
    return False


def place_of(path: str, line: int) -> str:
    return f"{path}, line {line}" if path else "An input"
