"""A source that is made from several fields, such as 'question: {question} context: {context}'."""

from string import Formatter
from typing import List, Optional, Sequence

from allennlp_t5heads.errors import InputError


class Template:
    """Fixed texts with a field between each two. `{{` and `}}` stand for braces."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.fields: List[str] = []
        self._fixed = [""]
        try:
            for text, name, spec, conversion in Formatter().parse(pattern):
                self._fixed[-1] += text
                if name is not None:
                    if not name.strip() or spec or conversion:
                        raise ValueError("braces must hold a field's name and nothing else")
                    self.fields.append(name.strip())
                    self._fixed.append("")
            if not self.fields:
                raise ValueError("it names no field")
        except (ValueError, TypeError) as error:
            raise InputError(
                f"`source_template` is {pattern!r}: {error}. Write a field as {{name}}, and a "
                "brace of the text twice."
            ) from None

    def fill(self, values: Sequence[str]) -> List[str]:
        """The source in segments: fixed texts at the even places, and values at the odd ones."""
        segments = self._fixed[:1]
        for value, text in zip(values, self._fixed[1:]):
            segments += [value, text]
        return segments

    def values_in(self, source: str) -> Optional[List[str]]:
        """The values of a source that is filled in already; None if it has another form."""
        first, *between, last = self._fixed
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
