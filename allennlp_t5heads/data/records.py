"""JSON Lines, JSON arrays, SQuAD and Parquet files as streams of records."""

import json
import re
from itertools import count, islice
from typing import Any, Container, Dict, Iterator, List, Optional, Sequence, Tuple, Union

from allennlp_t5heads.data import lines
from allennlp_t5heads.data.lines import RECORD_LIMIT, SURROGATE, excerpt, extension, too_long
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

FieldName = Union[int, str]
Records = Iterator[Tuple[int, Any]]  # each with its line; in Parquet and SQuAD, its number from 1

RECORD_EXTENSIONS = (".json", ".jsonl", ".ndjson", ".parquet")
_ABSENT = object()
_DEPTH_LIMIT = 100
_TOO_DEEP = f"it is nested too deeply, over {_DEPTH_LIMIT} levels"
_SQUAD_OPENING = re.compile(r'"data"\s*:\s*\[\s*\{[^{\[]*"paragraphs"\s*:\s*\[')
# What comes before an array's first item, and before each other, or else the array's end.
_FIRST = re.compile(r"[\s\ufeff]*\[\s*(?P<end>\]\s*)?")
_NEXT = re.compile(r"\s*(?:,|(?P<end>\]))\s*")
_FORMS = "Give one JSON object on each line, one array of objects, or SQuAD's format."


class _Number(float):
    """A number that prints as it was spelled, so that a target of 1.50 does not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


# NaN, which pandas leaves in a gap, is None.
_DECODER = json.JSONDecoder(parse_float=_Number, parse_constant=lambda name: None)


class ClassNumber(int):
    """The number that stands for a class in a Parquet file."""

    names: Sequence[str] = ()  # of all its column's classes

    @property
    def name(self) -> str:
        return [*self.names, ""][self]  # The hub's test sets have -1 for no class.


class Cells(dict):
    """A table's row as a record. The case of a column's name does not matter."""

    def spelling(self, name: str) -> str:
        return next((key for key in self if key.casefold() == name.casefold()), name)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self.spelling(str(name)))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self.spelling(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


def unused_name(name: str, taken: Container[str]) -> str:
    """The name, or the first of NAME_2, NAME_3 and so on that is free."""
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(name for name in names if name not in taken)


def read_records(path: PathLike, encoding: str) -> Records:
    """The records of a file. A blank line's record is None."""
    if extension(path) == ".parquet":
        return _parquet_rows(path)
    form = json_form(path, encoding)
    if form != "lines":
        return (_array_items if form == "array" else _squad_questions)(path, encoding)
    return (
        (number, parse_json(line, f"{path}, line {number}") if line.strip() else None)
        for number, line in enumerate(lines.read_lines(path, encoding), start=1)
    )


def json_form(path: PathLike, encoding: str) -> str:
    """Every form of JSON is published under every extension, so the file's opening decides."""
    opening = "".join(islice(lines.pieces(path, encoding), 20))
    if _FIRST.match(opening):
        return "array"
    return "squad" if _SQUAD_OPENING.search(opening) else "lines"


def parse_json(text: str, place: str) -> Any:
    try:
        return _shallow(_DECODER.decode(text.lstrip("\ufeff")), place)
    except (ValueError, RecursionError) as error:
        raise _invalid(place, error) from None


def _shallow(value: Any, place: str) -> Any:
    level = [value]
    for _ in range(_DEPTH_LIMIT + 1):
        level = [child for parent in level for child in _children(parent)]
        if not level:
            return value
    raise _invalid(place, _TOO_DEEP)


def texts_at(record: Any, field: FieldName, place: str) -> Optional[List[str]]:
    """The texts under a key or a dotted path such as "translation.en"; None if it is absent."""
    value = _value_at(record, str(field))
    if value is _ABSENT:
        return None
    return [_as_text(item, str(field), place) for item in _items(value, str(field))]


def targets_at(
    record: Any, field: FieldName, place: str, no_answer: Optional[str]
) -> Optional[List[Any]]:
    """As `texts_at`, but an object is its JSON, and a question without an answer has that one."""
    name, value = str(field), _value_at(record, str(field))
    if value is _ABSENT:
        return None
    items = _items(value, name)
    if any(isinstance(item, (dict, list)) for item in items):
        return [_as_text(as_json(value), name, place)]
    targets = [i if isinstance(i, ClassNumber) else _as_text(i, name, place) for i in items]
    is_answers = _is_answers(value, name) and isinstance(value, (dict, list))
    return [no_answer] if no_answer and is_answers and not any(map(str, targets)) else targets


def number_at(record: Any, field: FieldName) -> Any:
    """The field's first value if it is stored as a number or a truth value, and else None."""
    first, *_ = *_items(_value_at(record, str(field)), ""), None
    return first if isinstance(first, (int, float)) else None


def as_json(value: Any) -> str:
    """Numbers keep their spelling. Dates and the like become text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(k))}: {as_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, _Number):
        return value.spelling
    return json.dumps(None if value != value else value, ensure_ascii=False, default=str)


def _value_at(record: Any, name: str) -> Any:
    value = record
    for key in [name] if isinstance(record, dict) and name in record else name.split("."):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _ABSENT
    return value


def _items(value: Any, name: str) -> List[Any]:
    """A value as a list. SQuAD's answers are objects with a text, or one with a list of texts."""
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, dict) and "text" in item for item in items):
        if _is_answers(value, name) or all("answer_start" in item for item in items):
            return [text for item in items for text in _items(item["text"], "")]
    return [item for item in items if item is not None]


def _is_answers(value: Any, name: str) -> bool:
    return "answers" in name.split(".") or (isinstance(value, dict) and "answer_start" in value)


def all_texts(value: Any, place: str) -> Iterator[str]:
    """Every text in a record, at any depth."""
    if isinstance(value, (dict, list)):
        for child in _children(value):
            yield from all_texts(child, place)
    elif value is not None:
        yield _as_text(value, "a field", place)


def missing_field(record: Any, key: str, field: FieldName, place: str) -> InputError:
    """The error for a record that lacks the `field` which the reader's `key` names."""
    if not isinstance(record, dict):
        return InputError(f"{place}: {excerpt(str(record))} is not a JSON object. {_FORMS}")
    found = ", ".join(islice(_paths(record), 20)) or "none"
    several = (
        " (--source-field), or join several with `source_template`" if key == "source_field" else ""
    )
    return InputError(
        f'{place}: the record has no "{field}". Its fields are: {found}. '
        f"Name one of them in `{key}`{several}."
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


def _invalid(place: str, cause: Union[str, Exception]) -> InputError:
    reason = _TOO_DEEP if isinstance(cause, RecursionError) else str(cause)
    reason = reason.replace("line 1 column", "column")
    return InputError(f"{place}: this is not valid JSON ({reason}). {_FORMS}")


def _array_items(path: PathLike, encoding: str) -> Records:
    """Parses one item at a time, in a window of the text that is longer than any."""
    blocks = map("".join, lines.chunks(lines.pieces(path, encoding), RECORD_LIMIT, len))
    text, end, line, between = "", 0, 1, _FIRST
    while True:
        while len(text) - end <= RECORD_LIMIT and (block := next(blocks, "")):
            text, end = text[end:] + block, 0
        gap = between.match(text, end)
        line += gap[0].count("\n") if gap else 0
        place, between = f"{path}, line {line}", _NEXT
        if gap is None or (gap["end"] and gap.end() < len(text)):
            raise _invalid(place, "the array lacks a comma or its end, or something follows it")
        if gap["end"]:
            return
        start = gap.end()
        try:
            item, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            end = len(text) if error.msg.startswith("Unterminated") else error.pos
            if end - start <= RECORD_LIMIT:
                line += text.count("\n", start, error.pos)
                near = excerpt(text[error.pos : error.pos + 30])
                cause = f"{re.sub(' at$', '', error.msg)}, at {near}"
                raise _invalid(f"{path}, line {line}", cause) from None
        except (ValueError, RecursionError) as error:
            raise _invalid(place, error) from None
        if end - start > RECORD_LIMIT:
            raise too_long(place)
        yield line, _shallow(item, place)
        line += text.count("\n", start, end)


def _squad_questions(path: PathLike, encoding: str) -> Records:
    whole = parse_json("".join(lines.pieces(path, encoding)), str(path))
    questions = (
        {
            "id": question.get("id"),
            "title": article.get("title"),
            "context": paragraph["context"],
            "question": question["question"],
            "answers": _squad_answers(question),
        }
        for article in whole["data"]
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


def _squad_answers(question: dict) -> Optional[List[str]]:
    """None for a test set that hides them, which is not the same as having none."""
    if question.get("is_impossible"):
        return []
    return [answer["text"] for answer in question["answers"]] if "answers" in question else None


def _parquet_rows(path: PathLike) -> Records:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            # No threads, since a forked loader worker does not inherit them.
            batches = file.iter_batches(batch_size=256, use_threads=False)
            classes = _class_names(file.schema_arrow)
            rows = (row for batch in batches for row in _rows_of(batch, classes))
            yield from enumerate(rows, start=1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def arrow_rows(table: Any) -> List[dict]:
    return _rows_of(table, _class_names(table.schema))


def _rows_of(batch: Any, classes: Dict[str, List[str]]) -> List[dict]:
    columns = []
    for name, column in zip(batch.schema.names, batch.columns):
        # Widened by way of its text, a float32 of 3.8 does not become 3.799999952316284.
        is_narrow = column.type == "float"
        values = (column.cast("string").cast("double") if is_narrow else column).to_pylist()
        if name in classes:
            values = [_class_number(value, classes[name]) for value in values]
        columns.append(_with_dicts(values) if "map<" in str(column.type) else values)
    return [dict(zip(batch.schema.names, row)) for row in zip(*columns)]


def _class_names(schema: Any) -> Dict[str, List[str]]:
    """The names that the `datasets` library stores for each column of classes."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _class_number(value: Any, names: List[str]) -> Any:
    if not isinstance(value, (int, float)) or value not in range(-1, len(names)):
        return value
    number = ClassNumber(value)
    number.names = names
    return number


def _with_dicts(value: Any) -> Any:
    """Arrow gives a map as a list of pairs."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = {str(key): item for key, item in value}
    if isinstance(value, dict):
        return {key: _with_dicts(item) for key, item in value.items()}
    return list(map(_with_dicts, value)) if isinstance(value, list) else value
