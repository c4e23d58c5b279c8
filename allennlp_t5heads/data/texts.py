"""Every text of a file, for the commands that build, extend or trim a vocabulary."""

from typing import Any, Iterator, List, Optional

from allennlp_t5heads.data.headers import TARGET_NAME
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, extension, read_lines
from allennlp_t5heads.data.records import RECORD_EXTENSIONS, all_texts, read_records, targets_at
from allennlp_t5heads.data.tables import TABLE_EXTENSIONS, Table
from allennlp_t5heads.data.workbooks import is_workbook, sheet_names
from allennlp_t5heads.files import PathLike


def read_texts(path: PathLike, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    """The cells of a table, the values of records, or the lines of any other file."""
    texts: Iterator[str]
    if extension(path) in RECORD_EXTENSIONS:
        records = read_records(path, encoding)
        texts = (text for line, item in records for text in _texts(item, f"{path}, line {line}"))
    elif extension(path) in TABLE_EXTENSIONS:
        sheets: List[Optional[str]] = [*sheet_names(path)] if is_workbook(path) else [None]
        tables = (Table(path, encoding, False, ["source", "target"], sheet) for sheet in sheets)
        texts = (cell for table in tables for row in table.rows for cell in row.cells)
    else:
        texts = read_lines(path, encoding)
    return (text for text in texts if text.strip())


def _texts(record: Any, place: str) -> Iterator[str]:
    """A target that is an object comes as the JSON that the model is to write."""
    for key, value in record.items() if isinstance(record, dict) else [("", record)]:
        # The hub's "translation" holds a text for each language, and is never a target whole.
        if TARGET_NAME.fullmatch(key) and key != "translation":
            targets = targets_at(record, key, place, None) or []
            yield from (getattr(target, "name", target) for target in targets)
        else:
            yield from all_texts(value, place)
