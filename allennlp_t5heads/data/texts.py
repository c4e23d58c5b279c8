"""Every text of a file, for the commands that build, extend or trim a vocabulary."""

from typing import Iterator

from allennlp_t5heads.data.lines import DEFAULT_ENCODING, extension, read_lines
from allennlp_t5heads.data.records import RECORD_EXTENSIONS, all_texts, read_records
from allennlp_t5heads.data.tables import TABLE_EXTENSIONS, Table
from allennlp_t5heads.files import PathLike


def read_texts(path: PathLike, encoding: str = DEFAULT_ENCODING) -> Iterator[str]:
    """The cells of a table, the values of records, or the lines of any other file."""
    texts: Iterator[str]
    if extension(path) in RECORD_EXTENSIONS:
        records = read_records(path, encoding)
        texts = (text for line, item in records for text in all_texts(item, f"{path}, line {line}"))
    elif extension(path) in TABLE_EXTENSIONS:
        table = Table(path, encoding, quoting=False, names=["source", "target"])
        texts = (cell for row in table.rows for cell in row.cells)
    else:
        texts = read_lines(path, encoding)
    return (text for text in texts if text.strip())
