"""All the parts of a task, and which of them a record belongs to."""

from typing import Any, Callable, Dict, Iterable, List, Mapping, Optional, Sequence, TypeVar

from allennlp_t5heads.data.formats import Entry, place_of
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.part import Part
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import KEYS, Task

T = TypeVar("T")


class Parts:
    def __init__(self, task: Task, keys: Mapping[str, Any], make: Callable[..., Part]) -> None:
        """The reader's `keys` say how each part's files are laid out."""
        self.task = task
        layout = {key: value for key, value in keys.items() if key not in KEYS}
        known = [key for key in (*KEYS, *layout) if key != "parts"]
        self._parts: Dict[Optional[str], Part] = {None: make(task.part(None), layout)}
        for name in task.parts:
            own = (keys.get("parts") or {}).get(name, {})
            for key in own.keys() - set(known):
                raise InputError(f"`parts.{name}.{key}` is not a key. Use {', '.join(known)}.")
            # A part with a template of its own does not read the reader's field.
            unnamed = {"source_field": None} if own.get("source_template") else {}
            self._parts[name] = make(task.part(name), {**layout, **unnamed, **own})
        shared, *named = (part.task.source_prefix or part.template for part in self._parts.values())
        # Where only the parts say what to do with a text, it must be in one of them.
        self._is_required = not shared and any(named)
        self.default = next(iter(task.parts)) if self._is_required and len(named) == 1 else None

    def __getitem__(self, name: Optional[str]) -> Part:
        """Refuses a name that the task lacks. A task without parts reads all data alike."""
        if self.task.parts and name not in self._parts:
            self.task.part(name)
        return self._parts[name if self.task.parts else None]

    def entry(
        self, record: Any, path: str, line: int, needs_targets: bool, name: Optional[str] = None
    ) -> Entry:
        """A record, read as the part that it names, or else as the part `name`."""
        own = record.get("part") if self.task.parts and isinstance(record, dict) else None
        name = (name or self.default) if own in (None, "") else str(own)
        place = place_of(path, line)
        try:
            part = self[name]
        except InputError as error:
            raise InputError(f"{place}: {error.message}") from None
        if part.corruption is not None and needs_targets:
            raise InputError(f"{place}: the part {name!r} is raw text. Give it a file of its own.")
        return part.entry(record, path, line, needs_targets)._replace(part=name)

    def pair(self, entry: Entry, needs_targets: bool) -> Pair:
        if entry.part is None and self._is_required and not entry.is_blank:
            entry = self._recognised(entry) if entry.is_whole else entry._replace(part=self.default)
        return self[entry.part].pair(entry, needs_targets)

    def map(
        self, convert: Callable[[Part, List[Pair]], Iterable[T]], pairs: Sequence[Pair]
    ) -> List[T]:
        """Converts each part's pairs in one call, and keeps their order."""
        results = {
            name: iter(convert(self[name], [pair for pair in pairs if pair.part == name]))
            for name in dict.fromkeys(pair.part for pair in pairs)
        }
        return [next(results[pair.part]) for pair in pairs]

    def _recognised(self, entry: Entry) -> Entry:
        """A text that names no part may show it, by its prefix and template."""
        text, found = entry.values[0], {}
        for name, part in self._parts.items():
            prefix, template = part.task.source_prefix, part.template
            rest = text[len(prefix) :]
            has_form = template is None or template.values_in(rest) is not None
            is_marked = prefix or (template and any(map(str.strip, template.fixed)))
            if is_marked and has_form and text.startswith(prefix):
                found[name] = rest
        if len(found) != 1 and self.default is None:
            names = list(self.task.parts)
            raise InputError(
                f"{entry.place}: the model needs to know the part, one of {', '.join(names)}. Add "
                f'"part": "{names[0]}" to a record, write a data path as \'{{"{names[0]}": '
                '"FILE"}\', or give `generate` --part. For another task, set `parts` to null.'
            )
        name, text = found.popitem() if found else (self.default, text)
        return entry._replace(values=[text], part=name)
