"""A JSON schema or a regular expression, as a record or the search's options give it."""

import json
import reprlib
from typing import Any, Dict, Mapping

from allennlp_t5heads.errors import InputError

GRAMMARS = {"json_schema": "a JSON object, or its text", "regex": "a regular expression, as a text"}
_LONGEST = {"json_schema": 65_536, "regex": 4_096}  # in characters


def grammar_of(given: Mapping[str, Any]) -> Dict[str, str]:
    """The one of the two keys that is `given`, if any, with its checked text."""
    grammar = {name: _as_text(name, given[name]) for name in GRAMMARS if name in given}
    if len(grammar) > 1:
        raise InputError("json_schema and regex each describe the whole output. Keep one.")
    return grammar


def _as_text(name: str, value: Any) -> str:
    """As text, a schema keeps the order of its keys, and requests can share what it compiles to."""
    try:
        if name == "json_schema":
            value = json.loads(value) if isinstance(value, str) else value
            if not isinstance(value, (dict, bool)):
                raise TypeError("it is no object")
            text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        elif isinstance(value, str):
            text = value
        else:
            raise TypeError("it is no text")
        text.encode()  # refuses half of a surrogate pair
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is {reprlib.repr(value)}, but must be {GRAMMARS[name]}: {error}."
        ) from None
    if len(text) > _LONGEST[name]:
        raise InputError(
            f"{name} has {len(text):,} characters, and the limit is {_LONGEST[name]:,}. Shorten it."
        )
    return text
