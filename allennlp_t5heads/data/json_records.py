"""JSON Lines and JSON arrays as streams of records, and the texts at a path within a record."""

import json
import re
from typing import IO, Any, Iterator, List, Optional, Tuple, Union

from allennlp_t5heads.data.lines import (
    RECORD_LIMIT,
    SURROGATE,
    excerpt,
    open_text,
    read_lines,
    too_long,
    undecodable,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson")

# Numbers stay as they were spelled ("1.50"), and NaN, which pandas writes for a gap, is a gap.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_FORMS = "The file must hold one JSON object on each line, or one array of objects."


def read_records(path: PathLike, encoding: str) -> Iterator[Tuple[int, Any]]:
    """Each record with the number of its first line; a blank line's record is None."""
    # Both forms are published under both extensions, so the first character decides.
    with open_text(path, encoding) as stream:
        window = _Window(stream, path, encoding)
        if window.take("["):
            yield from _array_items(window)
            return
    for number, line in enumerate(read_lines(path, encoding), start=1):
        try:
            yield number, _DECODER.decode(line) if line.strip() else None
        except (json.JSONDecodeError, RecursionError) as error:
            raise _invalid(f"{path}, line {number}", _reason(error)) from None


def texts_at(record: Any, field: Union[str, int], place: str) -> Optional[List[str]]:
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
    items = value if isinstance(value, list) else [value]
    return [as_text(item, name, place) for item in items if item is not None]


def missing_field(record: Any, key: str, field: Union[str, int], place: str) -> InputError:
    """The error for a record that lacks the `field` which the reader's `key` names."""
    if not isinstance(record, dict):
        return InputError(f"{place}: {excerpt(str(record))} is not a JSON object. {_FORMS}")
    found = ", ".join(list(_paths(record))[:20]) or "none"
    return InputError(
        f'{place}: the record has no "{field}". Its fields are: {found}. '
        f"Set the reader's `{key}` to the one that holds the text."
    )


def _paths(record: dict) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{path}" for path in _paths(value))
        else:
            yield key


def as_text(value: Any, name: str, place: str) -> str:
    if isinstance(value, (dict, list)):
        raise InputError(
            f'{place}: "{name}" holds {excerpt(json.dumps(value, ensure_ascii=False))}, which is '
            f'not text. Give `source_field` or `target_field` a path to the text: "{name}.KEY".'
        )
    text = value if isinstance(value, str) else json.dumps(value)
    if SURROGATE.search(text):
        raise InputError(
            f'{place}: "{name}" holds half of a surrogate pair (\\ud800 to \\udfff), as left by '
            "cutting an emoji in two. Remove it."
        )
    return text


class _Window:
    """A view of a stream that always holds the next record whole, if it is within the limit."""

    def __init__(self, stream: IO[str], path: PathLike, encoding: str) -> None:
        self._stream, self._path, self._encoding = stream, path, encoding
        self._text, self._position, self._ended = "", 0, False
        self.line = 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self.line}"

    def peek(self) -> str:
        """Move past white space, and return the next character ("" at the end)."""
        while True:
            self._fill()
            found = _NOT_SPACE.search(self._text, self._position)
            self._move_to(found.start() if found else len(self._text))
            if found or self._ended:
                return found.group() if found else ""

    def take(self, character: str) -> bool:
        """Move past `character` if it comes next."""
        present = self.peek() == character
        if present:
            self._position += 1
        return present

    def take_value(self) -> Any:
        """Decode the value that `peek` stopped at."""
        self._fill()
        try:
            value, end = _DECODER.raw_decode(self._text, self._position)
        except RecursionError as error:
            raise _invalid(self.place, _reason(error)) from None
        except json.JSONDecodeError as error:
            # An open string is reported at its start, although it ran to the window's end.
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._position > RECORD_LIMIT:
                raise too_long(self.place) from None
            self._move_to(error.pos)
            raise _invalid(self.place, _reason(error)) from None
        if end - self._position > RECORD_LIMIT:
            raise too_long(self.place)
        self._move_to(end)
        return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _fill(self) -> None:
        # The margin keeps a token that the window's edge cuts in two beyond the limit.
        if self._ended or len(self._text) - self._position > RECORD_LIMIT + 100:
            return
        pieces = [self._text[self._position :]]
        wanted = 2 * RECORD_LIMIT - len(pieces[0])
        try:
            # Line by line, so that an undecodable byte can be traced to its line.
            while wanted and not self._ended:
                pieces.append(self._stream.readline(wanted))
                wanted -= len(pieces[-1])
                self._ended = not pieces[-1]
        except UnicodeError as error:
            line = self.line + "".join(pieces).count("\n")
            raise undecodable(self._path, self._encoding, line, error) from None
        self._text, self._position = "".join(pieces), 0


def _array_items(window: _Window) -> Iterator[Tuple[int, Any]]:
    while not window.take("]"):
        yield window.line, window.take_value()
        if not window.take(",") and window.peek() != "]":
            cause = "expecting ',' or ']'" if window.peek() else "the array is cut off"
            raise _invalid(window.place, cause)
    if window.peek():
        raise _invalid(window.place, "more follows the array")


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return re.sub(r"( starting)? at$", "", error.msg)
    return "nested too deeply"


def _invalid(place: str, reason: str) -> InputError:
    return InputError(f"{place}: this is not valid JSON ({reason}). {_FORMS}")
