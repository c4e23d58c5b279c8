"""Every text of a file, for the commands that build or trim a vocabulary."""

from typing import Any, Iterator

from allennlp_t5heads.data.json_records import JSON_EXTENSIONS, as_text, read_records
from allennlp_t5heads.data.lines import DEFAULT_ENCODING, extension, read_lines
from allennlp_t5heads.data.tables import TABLE_EXTENSIONS, Table
from allennlp_t5heads.files import PathLike


def read_texts(path: PathLike, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    """The cells of a table, the values of JSON records, or the lines of any other file."""
    texts: Iterator[str]
    if extension(path) in JSON_EXTENSIONS:
        records = read_records(path, encoding)
        texts = (
            text for line, record in records for text in _leaves(record, f"{path}, line {line}")
        )
    elif extension(path) in TABLE_EXTENSIONS:
        table = Table(path, encoding, quoting=False, names=["source", "target"])
        texts = (cell for row in table.rows for cell in row.cells)
    else:
        texts = read_lines(path, encoding)
    return (text for text in texts if text.strip())


def _leaves(value: Any, place: str, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, place, name)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, place, key)
    elif value is not None:
        yield as_text(value, key, place)
