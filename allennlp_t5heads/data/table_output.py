"""Writes a table again, with a last column of predictions.

In its own format it is a copy, to which only that column is added. In another format it is its
header and its rows.
"""

import gzip
import json
import logging
import re
import sys
from contextlib import contextmanager, suppress
from itertools import islice, repeat
from typing import IO, Any, Dict, Iterable, Iterator, List, Optional, Sequence, Tuple

from allennlp_t5heads.data import workbooks
from allennlp_t5heads.data.formats import FileFormat
from allennlp_t5heads.data.lines import bare, extension, is_utf8, stored_lines
from allennlp_t5heads.data.records import (
    RECORD_EXTENSIONS,
    as_json,
    json_form,
    read_records,
    unused_name,
)
from allennlp_t5heads.data.tables import DELIMITED_EXTENSIONS, TABLE_EXTENSIONS, Row, Table
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

logger = logging.getLogger(__name__)

Answered = Iterable[Tuple[Dict[str, Any], Any]]  # records, each with a text or a label's number

JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")
_FORMULA = re.compile(r'[\s"]*[=+\-@]')
_SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d+)*([eE][+-]?\d+)?%?")


def holds_rows(path: Optional[PathLike]) -> bool:
    """Whether a file's name says that it has rows or records, and not lines of text."""
    return path is not None and extension(path) in TABLE_EXTENSIONS + RECORD_EXTENSIONS


def write_table(
    output: Optional[PathLike],
    path: str,
    file_format: FileFormat,
    fields: Sequence[str],
    predictions: Iterable[Any],
    by_part: bool = False,
) -> None:
    """Write the file at `path` with `predictions`, one for each entry of `every_row`.

    Standard output (None), and a file whose name gives no format, get the input's own, or CSV.
    """
    own, texts, encoding = extension(path), iter(predictions), file_format.encoding
    is_text = own in DELIMITED_EXTENSIONS + JSON_EXTENSIONS
    kind = extension(output) if output and holds_rows(output) else own if is_text else ".csv"
    if own == kind == ".parquet":
        _copy_parquet(path, output, texts)
    elif own in JSON_EXTENSIONS and json_form(path, encoding) == "lines" and kind == own:
        _copy_json_lines(path, encoding, output, texts)
    elif own in RECORD_EXTENSIONS:
        records = (record for _, record in read_records(path, encoding))
        write_records(output, (pair for pair in zip(records, texts) if pair[0] is not None), kind)
    else:
        table, columns = file_format.open_table(path, fields, by_part=by_part)
        header = columns.header
        rows = (row for row in table.rows if header is None or row.line > header.line)
        if kind != own or kind not in (*DELIMITED_EXTENSIONS, *workbooks.WRITABLE_EXTENSIONS):
            write_records(output, _as_records(table, header, zip(rows, texts)), kind)
        elif table.sheet is not None:
            cells: Dict[int, Any] = {header.line: _new_name(header.cells)} if header else {}
            with _so_far(zip(rows, texts)) as done:
                cells.update((row.line, text) for row, text in done if text != "")
                workbooks.copy_with_column(path, table.sheet, output, cells, header and header.line)
        else:
            length = max((len(row.cells) for row in table.rows if row.width), default=1)
            table, _ = file_format.open_table(path, fields, by_part=by_part)
            # The copy is UTF-8, since another encoding may lack a prediction's characters. Excel
            # takes a file for UTF-8 only by this mark.
            is_plain = is_utf8(encoding) or next(stored_lines(path, encoding), "")[:1] == "\ufeff"
            _copy_delimited(table, header, length, "" if is_plain else "\ufeff", output, texts)
    if next(texts, None) is not None:
        raise InputError(f"{path} changed while it was being read. Run the command again.")


def write_records(output: Optional[PathLike], answered: Answered, kind: str = "") -> None:
    """Write a new table, in the format that `kind` or the file's name gives."""
    kind = kind or extension(output or "")
    if kind in workbooks.WORKBOOK_EXTENSIONS and kind != ".xlsx":
        raise InputError(f"A new {kind} file cannot be written. Name the output .xlsx.")
    with _so_far(answered) as done:
        _write_new(output, done, kind)


@contextmanager
def _so_far(answers: Iterable[Any]) -> Iterator[List[Any]]:
    """For a format that is written at once. After a stop, the block still gets what was done."""
    done: List[Any] = []
    try:
        done.extend(answers)
    except BaseException:
        if done:
            yield done
        raise
    yield done


def _write_new(output: Optional[PathLike], answered: Answered, kind: str) -> None:
    names = list(dict.fromkeys(name for record, _ in answered for name in record))
    names.append(_new_name(names))
    records = [{**record, names[-1]: text} for record, text in answered]
    if kind == ".parquet":
        import pyarrow.parquet

        columns = {name: _column([record.get(name) for record in records]) for name in names}
        pyarrow.parquet.write_table(pyarrow.table(columns), str(output))
    elif kind in JSON_EXTENSIONS:
        lines = list(map(as_json, records))
        with _text_file(output) as file:
            array = "[\n" + ",\n".join(lines) + "\n]\n"
            file.writelines([array] if kind == ".json" else (line + "\n" for line in lines))
    else:
        rows: List[list] = [names, *(list(map(record.get, names)) for record in records)]
        if kind == ".xlsx":
            return workbooks.write_workbook(output, rows, _as_text)
        delimiter = "," if kind == ".csv" else "\t"
        with _text_file(output) as file:
            for row in rows:
                cells = (_no_formula(_as_text(value)) for value in row)
                file.write(delimiter.join(_quoted(cell, delimiter + '"') for cell in cells) + "\n")


def _copy_delimited(
    table: Table,
    header: Optional[Row],
    length: int,
    mark: str,
    output: Optional[PathLike],
    texts: Iterator[Any],
) -> None:
    """`length` is the number of cells before the new one."""
    # In a TSV file whose quotes are text, a cell is quoted only where it would break the row.
    special = table.delimiter + '"' * table.quoted
    with _text_file(output) as file:
        file.write(mark + table.hint)
        for row in table.rows:
            if header is not None and row.line < header.line:
                file.write(row.stored)
                continue
            cell = _new_name(row.cells) if row == header else _no_formula(_as_text(next(texts)))
            text = row.stored.rstrip("\r\n")
            if (row.cells and bare(text).strip(" ")) or length == 1:
                gap = table.delimiter * max(length + 1 - max(len(row.cells), 1), 1)
                cell = _quoted(cell, special, table.quotes_every_text)
                file.write(text + gap + cell + row.stored[len(text) :])
            else:
                file.write(row.stored)
            file.flush()


def _copy_json_lines(
    path: str, encoding: str, output: Optional[PathLike], texts: Iterator[Any]
) -> None:
    name = _new_name({key for _, record in read_records(path, encoding) for key in record or ()})
    with _text_file(output) as file:
        for line, text in zip(stored_lines(path, encoding), texts):
            start, brace, end = line.rpartition("}")
            added = ", " + json.dumps({name: text}, ensure_ascii=False)[1:] if brace else ""
            file.write(start + added + end)
            file.flush()


def _copy_parquet(path: str, output: Optional[PathLike], texts: Iterator[Any]) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        own, count = file.schema_arrow, file.metadata.num_rows
        with _so_far(islice(texts, count)) as done:
            added = _column(done + [None] * (count - len(done)))
            schema = own.append(pyarrow.field(_new_name(own.names), added.type))
            with pyarrow.parquet.ParquetWriter(str(output), schema) as writer:
                for batch in file.iter_batches(batch_size=8192):
                    columns, added = [*batch.columns, added[: len(batch)]], added[len(batch) :]
                    writer.write_table(pyarrow.table(columns, schema=schema))


def _column(values: List[Any]) -> Any:
    """Of one type: their own, that of all but the empty cells, or else text."""
    import pyarrow

    for attempt in values, [None if value == "" else value for value in values]:
        with suppress(pyarrow.ArrowException, OverflowError):
            return pyarrow.array(attempt)
    return pyarrow.array([None if value is None else _as_text(value) for value in values])


def _as_records(table: Table, header: Optional[Row], rows: Iterable[Tuple[Row, Any]]) -> Answered:
    names: List[str] = []
    for row, text in rows:
        values = table.exact_cells(row)
        for index in range(len(names), max(row.width, header.width if header else 1)):
            names.append(unused_name(header.cell(index) if header else str(index), names))
        if row.width or len(names) == 1:
            yield dict(zip(names, [*values, *repeat(None, len(names))])), text


def _new_name(names: Iterable[str]) -> str:
    name = unused_name("prediction", {name.casefold() for name in names})
    if name != "prediction":
        logger.warning(f"The table has a column `prediction`, so the new one is `{name}`.")
    return name


def _as_text(value: Any) -> str:
    if isinstance(value, (dict, list, bool)):
        return as_json(value)
    return "" if value is None or value != value else str(value)


def _no_formula(text: str) -> str:
    """A spreadsheet runs a cell that begins as a formula, unless an apostrophe comes first."""
    return "'" + text if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _quoted(text: str, special: str, always: bool = False) -> str:
    if always or text.startswith('"') or any(character in text for character in special + "\r\n"):
        return '"' + text.replace('"', '""') + '"'
    return text


@contextmanager
def _text_file(output: Optional[PathLike]) -> Iterator[IO[str]]:
    if output is None:
        yield sys.stdout
        return
    opener: Any = gzip.open if str(output).lower().endswith(".gz") else open
    # Half an emoji, which JSON can hold, is written as JSON had it.
    with opener(output, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file
