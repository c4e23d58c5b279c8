"""What a model is for: how a record becomes its source, and an output an answer."""

import copy
import dataclasses
import re
from string import Formatter
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

from allennlp_t5heads.errors import InputError

Keys = Mapping[str, Any]

READERS = ("dataset_reader", "validation_dataset_reader")
BEAM_SIZE, MAX_STEPS = 4, 256  # of a search by default, here and in an export
SAMPLING = ("temperature", "top_k", "top_p")
TRANSFORMERS_NAMES = {
    "num_beams": "beam_size",
    "max_new_tokens": "max_steps",
    "min_new_tokens": "min_steps",
    "num_return_sequences": "n_best",
    "length_penalty": "length_penalty",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
}
SPLITS = ("sentences", "none")
_LIMITS = ("source_max_tokens", "target_max_tokens")
_STOCK_READER_KEYS = ("source_prefix", *_LIMITS)
# T5's instruction or MADLAD's tag. A query is not written sentence by sentence.
_INSTRUCTION = re.compile(
    r"\s*(?:translate (?:from )?(?:(?P<language>\w+) )?[\w ()-]{0,40}?to (?!sql)[\w ()-]{1,40}:"
    r"|<2[a-z]{2,3}(?:[_-][a-z0-9]+)*>)(?=(?P<space>\s*\n| ?))",
    re.IGNORECASE,
)


class Frame(NamedTuple):
    """A source in three parts. Each sentence of `text` is read between the other two."""

    before: str
    text: str
    after: str
    language: str  # of the text, if an instruction names it


@dataclasses.dataclass(frozen=True)
class Task:
    """Its fields are the reader's keys of the same names. Make one with `Task().updated(keys)`."""

    source_prefix: str = ""
    source_template: Optional[str] = None
    target_labels: Optional[Dict[str, str]] = None  # from a stored target to the model's text
    source_max_tokens: Optional[int] = None  # None: nothing is cut
    target_max_tokens: Optional[int] = None
    split: Optional[str] = None  # one of SPLITS; None: into sentences, where a source is translated
    no_answer: Optional[str] = "unanswerable"  # the target of a question that has no answer
    writes_sentinels: bool = False  # training sets it, if targets hold tokens like <extra_id_0>
    numeric_labels: bool = False  # training sets it, if its data stores the labels as numbers
    # Each part holds only the keys in which it differs; `part` gives it whole.
    parts: Dict[str, Dict[str, Any]] = dataclasses.field(default_factory=dict)

    def updated(self, keys: Keys) -> "Task":
        """This task under the task's keys among a reader's `keys`.

        An absent key keeps its value, and so does a `source_prefix` of None. Any other None
        removes the setting. Parts are updated by name.
        """
        parts = keys.get("parts", {})
        if parts is not None and not (
            isinstance(parts, dict) and all(isinstance(own, dict) for own in parts.values())
        ):
            raise InputError(f"`parts` is {parts!r}. Write it as {{de: {{source_prefix: '...'}}}}.")
        merged = {} if parts is None else dict(self.parts)
        for name, own in (parts or {}).items():
            # A part with a field of its own does not read the fields of the reader's template.
            untemplated = {"source_template": None} if "source_field" in own else {}
            merged[name] = {**untemplated, **merged.get(name, {}), **_checked(own)}
        return dataclasses.replace(self, **_checked(keys), parts=merged)

    def limited_by(self, fallback: Optional[Keys]) -> "Task":
        """With the reader's `fallback_limits` for those that this task lacks."""
        fallback = fallback or {}
        if not isinstance(fallback, dict) or fallback.keys() - set(_LIMITS):
            raise InputError(
                f"`fallback_limits` is {fallback!r}. It takes {' and '.join(_LIMITS)}."
            )
        return self.updated({key: fallback[key] for key in fallback if getattr(self, key) is None})

    def part(self, name: Optional[str]) -> "Task":
        """The whole task of one part. None stands for data that is in no part."""
        if name is None or not self.parts:
            return dataclasses.replace(self, parts={})
        if name not in list(self.parts):
            raise InputError(f"There is no part {name!r}. The parts are {', '.join(self.parts)}.")
        return dataclasses.replace(self, **self.parts[name], parts={})

    @property
    def template(self) -> Optional["Template"]:
        return None if self.source_template is None else Template(self.source_template)

    @property
    def label_texts(self) -> List[str]:
        """What the model chooses among; empty without labels."""
        return list(dict.fromkeys((self.target_labels or {}).values()))

    def frame(self, segments: Optional[Sequence[str]] = None) -> Optional[Frame]:
        """How a source is split, or without one how any is. None if it is read in one piece.

        The text is a template's last field, without an instruction that was typed into it.
        """
        if self.split == "none" or self.target_labels:
            return None
        if segments is None:
            segments = self.template.fill(self.template.fields) if self.template else [""]
        *first, text, after = segments if len(segments) > 1 else [*segments, ""]
        before = self.source_prefix + "".join(first)
        source = before + text
        found = _INSTRUCTION.match(source)
        if found is None:
            return Frame(before, text, after, "") if self.split else None
        if found.end() > len(before):
            start = found.end() + len(found["space"])
            before, text = source[:start], source[start:]
        says_more = bool(before[found.end() :].strip())
        frame = Frame(before, text, after, found["language"] or "")
        return None if says_more and not self.split else frame

    def fixed_texts(self) -> Iterator[str]:
        """All that the task itself puts in a source or a target, which a vocabulary must spell."""
        for task in map(self.part, (None, *self.parts)):
            around_fields = task.template.fixed if task.template else []
            yield from filter(None, [task.source_prefix, *around_fields, *task.label_texts])

    def to_json(self) -> Dict[str, Any]:
        """Every key, so that `updated` makes this task of it."""
        return dataclasses.asdict(self)

    def under_config(self, config: Keys) -> "Task":
        """This task under the keys of the reader that an AllenNLP config predicts with."""
        reader = config.get("validation_dataset_reader") or config.get("dataset_reader") or {}
        if reader.get("type") == "interleaving":
            return self.updated({"parts": reader["readers"]})
        if not _has_our_keys(reader):
            return Task(split="none").updated({key: reader.get(key) for key in _STOCK_READER_KEYS})
        task = self.limited_by(reader.get("fallback_limits")).updated(reader)
        data = config.get("train_data_path")
        if task.parts and isinstance(data, dict):  # It may name more, which have no keys.
            return task.updated({"parts": {name: {} for name in data}})
        return task

    def stated_in(self, config: Keys) -> Dict[str, Any]:
        """A copy of a config under which `Task()` is this task, if its readers have the keys."""
        config = copy.deepcopy(dict(config))
        for reader in filter(None, map(config.get, READERS)):
            if reader.get("type") == "interleaving":
                for name, keys in reader["readers"].items():
                    self.part(name)._state_in(keys)
            else:
                self._state_in(reader)
        return config

    def _state_in(self, reader: Dict[str, Any]) -> None:
        old_parts, stated, defaults = reader.get("parts") or {}, self.to_json(), Task().to_json()
        reader.pop("fallback_limits", None)
        for name, own in stated["parts"].items():
            own.update({k: v for k, v in old_parts.get(name, {}).items() if k not in KEYS})
        for key in KEYS if _has_our_keys(reader) else _STOCK_READER_KEYS:
            if key in reader or stated[key] != defaults[key]:
                reader[key] = stated[key]


KEYS = tuple(field.name for field in dataclasses.fields(Task))
# What the reader of formats 1 and 2 did where its config was silent.
FORMAT_2_DEFAULTS = Task(source_max_tokens=512, target_max_tokens=512, split="none")


class Template:
    """Fixed texts with a field between each two. `{{` and `}}` stand for braces."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.fields: List[str] = []
        self.fixed = [""]
        try:
            for text, name, spec, conversion in Formatter().parse(pattern):
                self.fixed[-1] += text
                if name is not None:
                    if not name.strip() or spec or conversion:
                        raise ValueError("braces must hold a field's name and nothing else")
                    self.fields.append(name.strip())
                    self.fixed.append("")
            if not self.fields:
                raise ValueError("it names no field")
        except (ValueError, TypeError) as error:
            raise InputError(
                f"`source_template` is {pattern!r}: {error}. Write a field as {{name}}, and a "
                "brace of the text twice."
            ) from None

    def fill(self, values: Sequence[str]) -> List[str]:
        """The source in segments: fixed texts at the even places, and values at the odd ones."""
        segments = self.fixed[:1]
        for value, text in zip(values, self.fixed[1:]):
            segments += [value, text]
        return segments

    def values_in(self, source: str) -> Optional[List[str]]:
        """The values of a source that is filled in already; None if it has another form."""
        first, *between, last = self.fixed
        if not source.startswith(first) or not source[len(first) :].endswith(last):
            return None
        values, rest = [], source[len(first) : len(source) - len(last)]
        for text in between:
            position = rest.find(text)
            if position < 0:
                return None
            values.append(rest[:position])
            rest = rest[position + len(text) :]
        return [*values, rest]


def _has_our_keys(reader: Keys) -> bool:
    """True also for a user's subclass, which is registered under another name."""
    return reader.get("type") in (None, "t5heads") or "model_name" in reader


def _checked(keys: Keys) -> Dict[str, Any]:
    """The task's keys among these, but for `parts`."""
    own = {key: keys[key] for key in KEYS if key in keys and key != "parts"}
    if own.get("source_prefix", "") is None:
        del own["source_prefix"]
    for key, value in own.items():
        if value is None:
            continue
        if key == "target_labels":
            own[key] = _labels(value)
        elif key == "source_template":
            Template(value)
        elif key.endswith("_max_tokens"):
            if type(value) is not int or value < 2:
                raise InputError(
                    f"`{key}` is {value!r}, but a text needs a token and the end token. Give 2 or "
                    "more, or null to cut nothing."
                )
        elif key == "split":
            if value not in SPLITS:
                raise InputError(f"`split` is {value!r}. Give 'sentences' or 'none'.")
        elif key in ("writes_sentinels", "numeric_labels"):
            own[key] = bool(value)
        elif not isinstance(value, str):
            raise InputError(f"`{key}` is {value!r}, but must be a text.")
    return own


def _labels(given: Any) -> Dict[str, str]:
    listed = given if isinstance(given, (list, tuple)) else [given]
    items = given.items() if isinstance(given, dict) else zip(listed, listed)
    # AllenNLP turns the text "None" into None, and `str` turns it back.
    labels = {str(stored).strip(): str(text).strip() for stored, text in items}
    if len(set(labels.values())) < 2 or not all(labels.values()):
        raise InputError(
            f"`target_labels` is {given!r}. Give two or more texts, as in ['no', 'yes'], or what "
            "the stored targets stand for, as in {'0': 'no', '1': 'yes'}."
        )
    return labels
