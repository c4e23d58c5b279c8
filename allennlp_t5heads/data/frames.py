"""A pandas DataFrame or a `datasets.Dataset` as records. Neither library is imported."""

from typing import Any, Dict, List, Sequence

from allennlp_t5heads.data.headers import role_of
from allennlp_t5heads.data.records import Cells, arrow_rows
from allennlp_t5heads.errors import InputError


def is_dataset(data: Any) -> bool:
    """Whether its rows are those of a stored table. A stream's are not, nor a transform's."""
    is_stored = hasattr(data, "with_format") and hasattr(data, "format")
    return is_stored and data.format["type"] != "custom"


def is_frame(data: Any) -> bool:
    """True also for a single column."""
    return hasattr(data, "with_format") or hasattr(data, "iloc")


def frame_rows(frame: Any) -> List[Cells]:
    """A missing value is None."""
    if isinstance(frame, dict):
        raise InputError(f"The data set has the splits {', '.join(frame)}. Give one of them.")
    if is_dataset(frame):
        return list(map(Cells, arrow_rows(frame.with_format("arrow")[:])))
    if not hasattr(frame, "iloc"):
        return [Cells(_plain(row)) for row in frame]
    frame = frame.to_frame() if frame.ndim == 1 else frame
    names = list(map(str, frame.columns))
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Several columns are named {name!r}. Rename all but one.")
    rows = frame.astype(object).where(frame.notna(), None).to_numpy()
    return [Cells(zip(names, map(_plain, row))) for row in rows]


def plain_fields(names: Sequence[str]) -> Dict[str, str]:
    """The reader's `source_field` and `target_field`, where two columns' names leave no doubt."""
    roles = {role_of(name): name for name in names}
    if not len(roles) == len(names) == 2 or roles.keys() - {"target", "id"} != {"source"}:
        return {}
    return {f"{role}_field": name for role, name in roles.items() if role != "id"}


def _plain(value: Any) -> Any:
    """Without numpy's numbers and arrays."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value
