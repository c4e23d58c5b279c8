"""Files of pairs that are token ids already, as `shrink` keeps its teacher's answers.

Their text would not do: it hides the unknown token, and may be cut into other pieces.
"""

import json
from typing import Any, Iterable, Iterator, List, NamedTuple, Optional

from allennlp_t5heads.data.encoding import Encoded
from allennlp_t5heads.data.fields import TextInstance
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.routing import Parts
from allennlp_t5heads.errors import InputError

SUFFIX = ".lessons"


class Lesson(NamedTuple):
    source_ids: List[int]
    target_ids: List[int]
    source: str
    target: str
    part: Optional[str] = None
    filler: bool = False


def holds_lessons(data_path: Any) -> bool:
    return str(data_path).endswith(SUFFIX)


def as_lines(lessons: Iterable[Lesson]) -> bytes:
    return "".join(json.dumps(lesson[:-1]) + "\n" for lesson in lessons).encode()


def read_lessons(path: Any) -> Iterator[Lesson]:
    with open(path, "rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield Lesson(*json.loads(line))
            except (ValueError, TypeError):
                raise InputError(
                    f"{path}, line {number}, is not as `shrink` wrote it. Run that again."
                ) from None


def instance_of(lesson: Lesson, parts: Parts) -> TextInstance:
    pair = Pair(lesson.source, [lesson.target], part=lesson.part, filler=lesson.filler)
    part = parts[lesson.part]
    source, target = (Encoded(ids, False) for ids in lesson[:2])
    return part.instance(part.prompt(pair, source), [target], [0, 0])
