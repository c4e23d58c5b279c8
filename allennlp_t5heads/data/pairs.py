"""A record as its task reads it: the source, its references, and what it asks of its answer."""

from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.findings import Lines
from allennlp_t5heads.data.formats import Entry
from allennlp_t5heads.data.grammars import GRAMMARS, grammar_of
from allennlp_t5heads.data.lines import chunks, excerpt
from allennlp_t5heads.data.records import texts_at
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import Template

_OPTIONS = ("choices", "target_prefix", *GRAMMARS)


class Pair(NamedTuple):
    source: str  # without the prefix
    references: List[str]  # none of them blank; training uses the first
    line: int = 0
    path: str = ""
    part: Optional[str] = None
    segments: Sequence[str] = ()  # of the source, if a template made it: see `Template.fill`
    tokens: Sequence[int] = ()  # of raw text, which has these in place of a source
    filler: bool = False  # a copy that only evens out the shards of a distributed run
    label: Any = None  # the first target as the data stores it, if the task has labels
    # What training has no use for:
    choices: Optional[List[str]] = None
    target_prefix: Optional[str] = None
    carried: Optional[Dict[str, Any]] = None  # the record's other keys
    grammar: Optional[Dict[str, str]] = None  # its json_schema or its regex


class Prompt(NamedTuple):
    """All that the model needs to answer a record. `about` is an instance's metadata."""

    ids: Sequence[int]
    about: Dict[str, Any]


def source_segments(entry: Entry, template: Optional[Template]) -> List[str]:
    """A source in one piece is a template's only field, or all of it filled in."""
    text = entry.values[0]
    if template is None or entry.is_blank:
        return [text]
    if not entry.is_whole:
        return template.fill(entry.values)
    values = template.values_in(text)
    if values is None and len(set(template.fields)) > 1:
        raise InputError(
            f"{entry.place}: {excerpt(text)} does not have the form of the `source_template` "
            f"{template.pattern!r}. Write it in that form, give its fields by name in JSON or in "
            "a table, or set `source_template` to null."
        )
    return template.fill(values or [text] * len(template.fields))


def with_options(pair: Pair, entry: Entry, is_scored: bool, target_fields: Sequence[Any]) -> Pair:
    """The pair with the record's options and other keys. A source's field is neither."""
    carried = entry.others
    own = {key: entry.record[key] for key in _OPTIONS if carried.get(key) not in (None, "")}
    own = {key: value for key, value in own.items() if key not in target_fields}
    if is_scored and not isinstance(own.get("choices"), list):
        own.pop("choices", None)  # Data sets have a field of that name in many forms.
    choices = None
    if "choices" in own:
        choices = texts_at(own, "choices", entry.place) if isinstance(own["choices"], list) else []
        if not choices or not all(choice.strip() for choice in choices):
            raise InputError(
                f'{entry.place}: "choices" must be a list of texts, such as ["yes", "no"]. If it '
                "is not meant to limit the answer, rename it."
            )
        if is_scored and not set(choices) & set(pair.references):
            raise InputError(
                f'{entry.place}: the target {excerpt(pair.references[0])} is none of the "choices",'
                " so no answer can be right. Correct it, rename the key, or read it in the "
                "`source_template`."
            )
    try:
        grammar = grammar_of({key: carried[key] for key in own})
    except InputError as error:
        raise InputError(f"{entry.place}: {error.message}") from None
    return pair._replace(
        choices=choices,
        grammar=grammar or None,
        target_prefix=" ".join(texts_at(own, "target_prefix", entry.place) or []) or None,
        carried={key: value for key, value in carried.items() if key not in own},
    )


def grouped(pairs: Iterable[Pair], joined: Lines) -> Iterator[Pair]:
    """Rows with one source and different targets as one pair. Mere copies stay as they are.

    The rows that are `joined` to an earlier one are noted there.
    """
    pairs = list(pairs)
    groups: Dict[tuple, List[Pair]] = {}
    keys = [
        (pair.part, pair.source, pair.target_prefix, str(pair.grammar), *(pair.choices or ()))
        for pair in pairs
    ]
    for key, pair in zip(keys, pairs):
        groups.setdefault(key, []).append(pair)
    mixed = {key for key, rows in groups.items() if len({tuple(r.references) for r in rows}) > 1}
    for key, pair in zip(keys, pairs):
        if key not in mixed:
            yield pair
        elif pair is groups[key][0]:
            references = dict.fromkeys(text for row in groups[key] for text in row.references)
            yield pair._replace(references=list(references))
        else:
            joined.add(pair.path, pair.line)


def in_chunks(pairs: Iterable[Pair]) -> Iterator[List[Pair]]:
    """Groups to tokenize in one call."""
    return chunks(pairs, 512, lambda pair: len(pair.source) + sum(map(len, pair.references)))
