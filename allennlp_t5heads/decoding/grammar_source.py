"""Checks a JSON schema or a regular expression, and writes it in llguidance's notation."""

import difflib
import json
import math
from decimal import Decimal
from typing import Any, Dict, Iterator, List, NamedTuple, Set, Tuple
from urllib.parse import unquote

import regex

from allennlp_t5heads.compat import import_llguidance
from allennlp_t5heads.errors import InputError

_LARGEST_NUMBER = 2**53  # llguidance holds numbers as doubles
# llguidance has budgets for its work, but none that covers these.
_MOST = {"properties": 1000, "required": 1000, "patternProperties": 32, "multipleOf": 32}
_LARGEST_FACTOR = 1000
_DEEPEST = 100
# A model may space and escape its JSON as it was taught to, but cannot go on writing spaces.
_STYLE = {
    "whitespace_pattern": r" |\n {0,32}|\n\t{1,8}",
    "json_allow_general_unicode_escapes": True,
}
# llguidance's dates have 29 February in every year.
_REAL_DAY = (
    r"^(\d{4}-(0[13-9]|1\d|02-([01]\d|2[0-8]))"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = "items prefixItems additionalItems additionalProperties anyOf oneOf allOf".split()
_NUMERIC = "const enum minimum maximum exclusiveMinimum exclusiveMaximum multipleOf".split()
_PLAIN = (
    "type required minItems maxItems minProperties maxProperties minLength maxLength pattern "
    "format $ref $schema $id id $anchor"
).split()
_KEYWORDS = (*_BY_NAME, *_NESTED, *_NUMERIC, *_PLAIN)
_REMARKS = (
    "title description default example examples $comment deprecated readOnly writeOnly "
    "contentMediaType contentEncoding discriminator nullable"
).split()

# The parts of an expression. Those in the group stand for one character.
_PART = regex.compile(
    r"\(\?(?:P?<\w+>|[a-zA-Z-]*[:)])|\{[\d, ]+\}|[()|*+?^$]|\\[AZzbB]"
    r"|(\[\^?\]?(?:\\.|[^\]\\])*+\]?|\\[pPxu]\{[^}]*\}?|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|.)",
    regex.DOTALL,
)
# Python's meaning, where llguidance's is another.
_AS_PYTHON = {
    r"\w": r"[\p{L}\p{N}_]",
    r"\W": r"[^\p{L}\p{N}_]",
    r"\s": r"[\s\x1c-\x1f]",
    r"\S": r"[^\s\x1c-\x1f]",
    r"\Z": r"\z",
}


class Source(NamedTuple):
    rule: str  # the right side of a Lark rule
    characters: Set[str]  # that it spells out
    classes: Set[str]  # expressions for one character; in a schema, before JSON escapes it


def from_regex(pattern: str) -> Source:
    escaped = import_llguidance().regex_to_lark(
        _PART.sub(lambda part: _as_python(part[0]), pattern), ""
    )
    return Source(f"/{escaped}/", set(), _classes(pattern))


def _as_python(part: str) -> str:
    # Where \d allows a digit, it is one that every program reads.
    meanings = _AS_PYTHON if part.startswith("[^") else {**_AS_PYTHON, r"\d": "[0-9]"}
    if len(part) == 1 or part[0] != "[":
        return meanings.get(part, part)
    # Python has no classes within classes, and no operators between them.
    return "[" + regex.sub(r"\\.|[\[&~]", lambda m: meanings.get(m[0], "\\" + m[0][-1]), part[1:])


def from_schema(text: str) -> Source:
    schema = json.loads(text)
    places = dict(_subschemas(schema, "#"))
    characters: Set[str] = set()
    classes: Set[str] = set()
    _check_size(list(places.values()))
    for place, each in places.items():
        for key in list(each):
            is_remark = key in _REMARKS or (key.startswith("x-") and key != "x-guidance")
            if is_remark or (key, each[key]) == ("uniqueItems", False):
                del each[key]
            else:
                _check_keyword(each, key, place, places)
        if each.get("format") in ("date", "date-time"):
            each["allOf"] = [*_listed(each.get("allOf")), {"pattern": _REAL_DAY}]
        characters.update(_spelled_out(each))
        patterns = [each.get("pattern"), *_listed(each.get("patternProperties"))]
        classes.update(*(_classes(one) for one in patterns if isinstance(one, str)))
    # With \u, a free name could spell a listed one, and so escape that one's schema.
    is_open = any(
        each.get("patternProperties")
        or (each.get("properties") and each.get("additionalProperties") is not False)
        for each in places.values()
    )
    style = {**_STYLE, "json_allowed_escapes": 'nrbtf\\"' + "u" * (not is_open)}
    whole = {**(schema if isinstance(schema, dict) else {"allOf": [schema]}), "x-guidance": style}
    return Source(f"%json {json.dumps(whole)}", characters, classes)


def in_required_order(schema: Any) -> Any:
    """Jsonnet sorts an object's keys, so in a config only `required` still has the user's order."""
    for _, each in _subschemas(schema, "#"):
        names = each.get("properties")
        if isinstance(names, dict):
            first = [name for name in map(str, _listed(each.get("required"))) if name in names]
            each["properties"] = {name: names[name] for name in [*first, *names]}
    return schema


def _subschemas(schema: Any, place: str) -> Iterator[Tuple[str, Dict[str, Any]]]:
    """Each schema within this one, with its JSON pointer. llguidance refuses a misshapen one."""
    if place.count("/") > _DEEPEST:
        raise InputError(f"json_schema is nested more than {_DEEPEST} levels deep. Flatten it.")
    if isinstance(schema, list):
        for number, each in enumerate(schema):
            yield from _subschemas(each, f"{place}/{number}")
    elif isinstance(schema, dict):
        yield place, schema
        for key, value in schema.items():
            if key in _NESTED:
                yield from _subschemas(value, f"{place}/{key}")
            elif key in _BY_NAME and isinstance(value, dict):
                for name, each in value.items():
                    step = name.replace("~", "~0").replace("/", "~1")
                    yield from _subschemas(each, f"{place}/{key}/{step}")


def _check_size(schemas: List[Dict[str, Any]]) -> None:
    for key, most in _MOST.items():
        count = sum(len(_listed(each.get(key))) for each in schemas)
        if count > most:
            raise _refusal("#", f"there are {count} entries of {key} in all, and {most} may be")
    factor = 1
    for value in (each.get("multipleOf") for each in schemas):
        if type(value) in (int, float):
            _, digits, exponent = Decimal(str(value)).normalize().as_tuple()
            whole = int(Decimal((0, digits, max(0, int(exponent))))) or 1
            factor *= whole // math.gcd(factor, whole)
    if factor > _LARGEST_FACTOR:
        raise _refusal(
            "#",
            "without their decimal points, the values of multipleOf must all divide one number "
            f"up to {_LARGEST_FACTOR}",
        )


def _check_keyword(schema: Dict[str, Any], key: str, place: str, places: Dict[str, Any]) -> None:
    """Refuses what llguidance would pass over, or follow only in part."""
    value = schema[key]
    if key not in _KEYWORDS:
        close = difflib.get_close_matches(key[:40], _KEYWORDS, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]}?" if close else "Remove it, and check the outputs for it."
        raise InputError(f"json_schema, at {place}: a search cannot follow {key!r}. {hint}")
    if key == "$ref" and not (
        isinstance(value, str) and (unquote(value) in places or regex.fullmatch(r"#[\w.-]+", value))
    ):
        raise _refusal(place, f"$ref must point into the schema, as #/$defs/name does, not {value}")
    if key in _NUMERIC and any(abs(number) > _LARGEST_NUMBER for number in _numbers(value)):
        raise _refusal(place, f"the numbers in {key} must be within ±2^53")
    if key == "minProperties" and isinstance(value, (int, float)):
        # A name that the schema leaves free may be written twice, and then counts once.
        if value > len(set(map(str, _listed(schema.get("required"))))) + 1:
            raise _refusal(place, "minProperties can be at most one more than the required names")


def _refusal(place: str, problem: str) -> InputError:
    return InputError(f"json_schema, at {place}: {problem}. Change it.")


def _listed(value: Any) -> List[Any]:
    return list(value) if isinstance(value, (list, dict)) else [] if value is None else [value]


def _numbers(value: Any) -> List[float]:
    found, level = [], [value]
    while level:
        found += [each for each in level if isinstance(each, (int, float))]
        lists = (list(each.values()) if isinstance(each, dict) else each for each in level)
        level = [inner for each in lists if isinstance(each, list) for inner in each]
    return found


def _spelled_out(schema: Dict[str, Any]) -> str:
    """The JSON of the names and values that a schema gives, and the marks that its types need."""
    names = [*_listed(schema.get("properties")), *_listed(schema.get("required"))]
    values = [
        *names,
        *_listed(schema.get("enum")),
        *([schema["const"]] if "const" in schema else []),
    ]
    kinds = _listed(schema.get("type"))
    marks = '{}":,' * bool(names or "object" in kinds) + "[]," * ("array" in kinds)
    marks += '"' * ("string" in kinds) + "0123456789" * ("integer" in kinds or "number" in kinds)
    return marks + "".join(json.dumps(value, ensure_ascii=False) for value in values)


def _classes(pattern: str) -> Set[str]:
    return set(_PART.findall(pattern)) - {""}
