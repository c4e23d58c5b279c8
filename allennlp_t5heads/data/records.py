"""JSON Lines, JSON arrays, SQuAD and Parquet files as streams of records."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any, Iterator, List, Optional, Tuple, Union

import ijson

from allennlp_t5heads.data.lines import (
    RECORD_LIMIT,
    SURROGATE,
    excerpt,
    extension,
    open_text,
    read_lines,
    too_long,
    undecodable,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

FieldName = Union[int, str]
Records = Iterator[Tuple[int, Any]]  # each with its line; in Parquet and SQuAD, its number from 1

RECORD_EXTENSIONS = (".json", ".jsonl", ".ndjson", ".parquet")
_DEPTH_LIMIT = 100
_TOO_DEEP = f"it is nested too deeply, over {_DEPTH_LIMIT} levels"
_SQUAD_OPENING = re.compile(r'"data"\s*:\s*\[\s*\{[^{\[]*"paragraphs"\s*:\s*\[')
_FORMS = "Give one JSON object on each line, one array of objects, or SQuAD's format."


class _Number(float):
    """A number that prints as it was spelled, so that a target of 1.50 does not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def read_records(path: PathLike, encoding: str) -> Records:
    """The records of a file. A blank line's record is None."""
    if extension(path) == ".parquet":
        return _parquet_rows(path)
    # Every form of JSON is published under every extension, so the file's opening decides.
    with open_text(path, encoding) as stream:
        opening = "".join(piece for _, piece in islice(_pieces(stream, path, encoding), 20))
    if opening.lstrip().startswith("["):
        return _array_items(path, encoding)
    if _SQUAD_OPENING.search(opening):
        return _squad_questions(path, encoding)
    return (
        (number, parse_json(line, f"{path}, line {number}") if line.strip() else None)
        for number, line in enumerate(read_lines(path, encoding), start=1)
    )


def parse_json(text: str, place: str) -> Any:
    """The value of a JSON text. NaN, which pandas leaves in a gap, is None."""
    try:
        value = json.loads(text.lstrip("\ufeff"), parse_float=_Number, parse_constant=_gap)
    except RecursionError:
        raise _invalid(place, _TOO_DEEP) from None
    except ValueError as error:
        raise _invalid(place, str(error).replace("line 1 column", "column")) from None
    level = [value]
    for _ in range(_DEPTH_LIMIT + 1):
        level = [child for parent in level for child in _children(parent)]
        if not level:
            return value
    raise _invalid(place, _TOO_DEEP)


def texts_at(record: Any, field: FieldName, place: str) -> Optional[List[str]]:
    """The texts under a key or a dotted path such as "translation.en"; None if it is absent."""
    name = str(field)
    value = record
    for key in [name] if isinstance(record, dict) and name in record else name.split("."):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    if isinstance(value, dict) and {"text", "answer_start"} <= value.keys():
        value = value["text"]  # SQuAD's answers, as the hub stores them
    items = value if isinstance(value, list) else [value]
    return [_as_text(item, name, place) for item in items if item is not None]


def all_texts(value: Any, place: str) -> Iterator[str]:
    """Every text in a record, at any depth."""
    if isinstance(value, (dict, list)):
        for child in _children(value):
            yield from all_texts(child, place)
    elif value is not None:
        yield _as_text(value, "a field", place)


def as_plain_json(record: dict) -> dict:
    """A copy that `json.dumps` can write: dates and the like become text."""
    return json.loads(json.dumps(record, default=str), parse_constant=_gap)


def missing_field(record: Any, key: str, field: FieldName, place: str) -> InputError:
    """The error for a record that lacks the `field` which the reader's `key` names."""
    if not isinstance(record, dict):
        return InputError(f"{place}: {excerpt(str(record))} is not a JSON object. {_FORMS}")
    found = ", ".join(islice(_paths(record), 20)) or "none"
    several = ", or join several with `source_template`" if key == "source_field" else ""
    return InputError(
        f'{place}: the record has no "{field}". Its fields are: {found}. '
        f"Name one of them in the reader's `{key}`{several}."
    )


def _paths(record: dict) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{path}" for path in _paths(value))
        else:
            yield str(key)


def _as_text(value: Any, name: str, place: str) -> str:
    if isinstance(value, (dict, list, tuple, bytes)):
        raise InputError(
            f'{place}: "{name}" holds {excerpt(str(value))}, which is not text. '
            f'Give the reader a path to the text, such as "{name}.KEY".'
        )
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > RECORD_LIMIT:
        raise too_long(place)
    if SURROGATE.search(text):
        raise InputError(
            f'{place}: "{name}" holds half of a surrogate pair (\\ud800 to \\udfff), as left by '
            "cutting an emoji in two. Remove it."
        )
    return "" if value != value else text  # NaN is a gap


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _gap(_: str) -> None:
    return None


def _invalid(place: str, reason: str) -> InputError:
    return InputError(f"{place}: this is not valid JSON ({reason}). {_FORMS}")


def _pieces(stream: IO[str], path: PathLike, encoding: str) -> Iterator[Tuple[int, str]]:
    """Numbered lines, with long ones in pieces: a whole file may be one line."""
    line = 1
    try:
        for index, piece in enumerate(iter(lambda: stream.readline(8192), "")):
            yield line, piece if index else piece.lstrip("\ufeff")
            line += piece.endswith("\n")
    except UnicodeError as error:
        raise undecodable(path, encoding, line, error) from None


def _whole_file(path: PathLike, encoding: str) -> Any:
    with open_text(path, encoding) as stream:
        return parse_json("".join(piece for _, piece in _pieces(stream, path, encoding)), str(path))


def _array_items(path: PathLike, encoding: str) -> Records:
    events = ijson.sendable_list()
    # The backends in C turn half an emoji into "?" without an error.
    parser = ijson.get_backend("python").basic_parse_coro(events)
    line = first_line = 1
    depth = size = done = 0
    try:
        with open_text(path, encoding) as stream:
            for line, piece in _pieces(stream, path, encoding):
                size += len(piece)
                if size > RECORD_LIMIT:
                    raise too_long(f"{path}, line {first_line}")
                parser.send(piece.encode())
                for event, value in events:
                    was_inside = depth > 0
                    if depth == 1:
                        builder, first_line = ijson.ObjectBuilder(), line
                    depth += event.startswith("start_") - event.startswith("end_")
                    if depth > _DEPTH_LIMIT:
                        raise _invalid(f"{path}, line {line}", _TOO_DEEP)
                    if was_inside and depth > 0:
                        builder.event(
                            event, _Number(str(value)) if type(value) is Decimal else value
                        )
                        if depth == 1:
                            yield first_line, builder.value
                            size, done = 0, done + 1
                events.clear()
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        if "symbol 'N'" not in str(error):
            raise _invalid(f"{path}, line {line}", str(error)) from None
        # Python writes NaN, which is not JSON. Only its own parser reads that, and all at once.
        yield from enumerate(_whole_file(path, encoding)[done:], start=done + 1)
    finally:
        with suppress(ijson.JSONError):  # a parser that was left early complains as it closes
            parser.close()


def _squad_questions(path: PathLike, encoding: str) -> Records:
    questions = (
        {
            "id": question.get("id"),
            "title": article.get("title"),
            "context": paragraph["context"],
            "question": question["question"],
            "answers": [answer["text"] for answer in question.get("answers", [])],
        }
        for article in _whole_file(path, encoding)["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    )
    try:
        yield from enumerate(questions, start=1)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} begins as SQuAD's format, but departs from it ({error!r}). Each paragraph "
            "needs a context and qas, each of those a question, and each answer a text."
        ) from None


def _parquet_rows(path: PathLike) -> Records:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            # No threads, since a forked loader worker does not inherit them.
            batches = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate(chain.from_iterable(map(_rows_of, batches)), start=1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _rows_of(batch: Any) -> List[dict]:
    # Widened by way of its text, a float32 of 3.8 does not become 3.799999952316284.
    columns = [
        (column.cast("string").cast("double") if column.type == "float" else column).to_pylist()
        for column in batch.columns
    ]
    return [dict(zip(batch.schema.names, row)) for row in zip(*columns)]
