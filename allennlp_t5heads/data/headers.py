"""Which row of a table is its header, and which columns hold the source and the targets.

What a table shows plainly is used. A table that could be read in two ways is an error.
"""

import re
from collections import Counter
from statistics import median
from typing import List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.lines import excerpt
from allennlp_t5heads.data.records import FieldName
from allennlp_t5heads.data.tables import HEADER_ROWS, Row, Table, find_header, usual_width
from allennlp_t5heads.errors import InputError


def _names(words: str) -> "re.Pattern[str]":
    return re.compile(rf"({words.replace(' ', '|')})s?([ _-]?\d|[ _-]text|[_-]\w+)?", re.IGNORECASE)


ID_NAME = re.compile(r"|#|id|idx|index|no\.|row|uid|uuid|key|unnamed: 0|\w+[ _]id", re.IGNORECASE)
TARGET_NAME = _names(
    "target tgt trg output label category class intent answer response completion summary "
    "translation reference"
)
_SOURCE_NAME = _names("source src input text sentence question prompt article document")
# "it" and "no" are left out, because they are also sentences.
_LANGUAGE = _names(
    "english german french spanish italian russian chinese japanese arabic hindi "
    "en de fr es pt nl ru zh ja ko ar ro cs pl tr fi sv eng deu fra spa"
)
_BESIDE_A_SOURCE = ("source", "target", "answers", "part", "choices", "target_prefix")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?[.)]?")
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f][\"')\u201d]*$")


class Columns(NamedTuple):
    sources: List[int]
    targets: List[int]
    width: int  # the most cells that a row may fill
    header: Optional[Row] = None
    is_whole: bool = False  # the one source column stands in for the fields that were named


def find_columns(
    table: Table,
    sources: Sequence[FieldName],
    targets: Sequence[FieldName],
    needs_targets: bool,
    strict: bool,
    fields_required: bool,
) -> Columns:
    """Locate the fields. Without any, the table's own names or its shape must tell."""
    rows = [row for row in table.opening if row.width]
    wanted = [*(sources or ["source"]), *(targets or ["target"] * needs_targets)]
    if not rows:
        return Columns([0] * max(len(sources), 1), [], 1)
    columns = _named(table, sources or ["source"], targets or ["target"], needs_targets)
    if columns is not None:
        return columns

    width = usual_width(rows)
    if width == 2 and len([*sources, *targets]) == 1:  # one column is named, and one is left
        (name,) = *sources, *targets
        header = checked_header(table, [name]) if isinstance(name, str) else None
        index = header.columns(str(name))[0] if header else name
        if index in (0, 1) and (needs_targets or targets) and (not header or header.width == 2):
            own, left = [int(index)], [1 - int(index)]
            return Columns(*((own, left) if sources else (left, own)), 2, header)
    numbers = [name for name in (*sources, *targets) if isinstance(name, int)]
    needed = wanted if needs_targets else wanted[: max(len(sources), 1)]
    if numbers[: len(needed)] == needed:
        # Empty cells count here: a column of notes may be filled on a few rows only.
        width = max(width, min(len(row.cells) for row in rows))
        if max(numbers[: len(needed)]) >= width:
            raise _unclear(table, rows[0], f"has {width} column(s), too few for {_listed(needed)}")
        header = (
            rows[0] if strict and role_of(rows[0].cell(numbers[0])) not in (None, "id") else None
        )
        return Columns(numbers[: len(sources)], numbers[len(sources) :], width, header)

    # A model that learnt from named fields still reads a plain file of pairs.
    if len(set(sources)) <= 1 and not numbers and not fields_required:
        columns = _named(table, ["source"], ["target"], needs_targets)
        if columns is None or not is_plain(columns.header.cells if columns.header else ()):
            columns = _unnamed(table, rows, [*sources, *targets], needs_targets, strict)
        if columns is not None:
            return columns._replace(is_whole=True)
    top = next(row for row in rows if row.width >= width)
    where = f"none of its first {HEADER_ROWS} rows is a header with {_listed(wanted)}"
    raise _unclear(table, top, f"has {width} column(s), and {where}", width == 1 and needs_targets)


def is_plain(names: Sequence[str]) -> bool:
    """Whether no name suggests a text that could be the source, but for "source" itself."""
    return all(name.lower() in _BESIDE_A_SOURCE or ID_NAME.fullmatch(name) for name in names)


def checked_header(table: Table, names: Sequence[str]) -> Optional[Row]:
    """The row that holds `names`. Those above it are titles, so none may look like data."""
    header = find_header(table.opening, names)
    if header is not None:
        for row in table.opening[: table.opening.index(header)]:
            if sum(map(bool, row.cells)) >= max(sum(map(bool, header.cells)), 2):
                raise InputError(
                    f"{table.path}, line {row.line}: {table.shown(row)} is a full row above the "
                    f"header on line {header.line}. Delete it if it is a title. If all rows are "
                    "data, give `source_field` and `target_field` as column numbers from 0."
                )
    return header


def _named(
    table: Table, sources: Sequence[FieldName], targets: Sequence[FieldName], needs_targets: bool
) -> Optional[Columns]:
    header = checked_header(table, [name for name in (*sources, *targets) if isinstance(name, str)])
    if header is None and not needs_targets:
        names = [name for name in sources if isinstance(name, str)]
        header = find_header(table.opening, names)
        above = table.opening[: table.opening.index(header)] if header else []
        if header and above and above[-1].width >= header.width and list(sources) == ["source"]:
            return None  # below a row of data, "source" is only a word
        header = checked_header(table, names)
    if header is None:
        return None
    found = [[f] if isinstance(f, int) else header.columns(f) for f in (*sources, *targets)]
    for name, same in zip(sources, found):
        if len(same) > 1:
            raise InputError(
                f"{table.path}, line {header.line}: several columns are named {name!r}. "
                "Rename all but one."
            )
    others = [index for index in range(header.width) if [index] not in found]
    if not found[-1] and list(targets) == ["target"] and header.width == 2:
        found[-1] = [index for index in others if role_of(header.cell(index)) == "target"]
    # Target columns of one name are several references.
    indices = [index for same in found for index in same]
    return Columns(indices[: len(sources)], indices[len(sources) :], header.width, header)


def _unnamed(
    table: Table, rows: List[Row], named: Sequence[FieldName], needs_targets: bool, strict: bool
) -> Optional[Columns]:
    """The columns of a table that has only one or two. None if that is not all it has."""
    # Columns that are empty throughout are a margin, though a title may stand in it.
    width = usual_width(rows)
    full = [row for row in rows if row.width == width]
    first = min(next(index for index, cell in enumerate(row.cells) if cell) for row in full)
    if not all(map(role_of, full[0].cells[first:width])):
        first = min(next(index for index, cell in enumerate(row.cells) if cell) for row in rows)
    count = width - first
    if table.is_csv and not needs_targets and all(row.width <= 2 for row in rows):
        if any(len(row.cells) == 1 for row in rows) and not _has_roles(rows):
            count = 1  # so a second cell is a comma that was not quoted
    if not 1 + needs_targets <= count <= 2:
        return None
    indices = list(range(first, first + count))
    top, *others = rows if count == 1 else [row for row in rows if row.width > first + 1]
    roles = [role_of(top.cell(index)) for index in indices]
    if "source" in roles and set(roles) <= {"source", "target", "id"} and len(set(roles)) == count:
        targets = [index for index, role in zip(indices, roles) if role == "target"]
        if named or (needs_targets and not targets):
            return None
        header = checked_header(table, [top.cell(index) for index in indices if top.cell(index)])
        return Columns([first + roles.index("source")], targets, first + count, header)

    below = [[row.cell(index) for row in others] or [""] for index in indices]
    cells = [top.cell(index) for index in indices]
    if (cells[0] or top is rows[0]) and _may_be_a_header(cells, below, strict):
        raise _unclear(table, top, "may begin with a header, which does not say what the source is")
    if count == 2 and _may_be_ids_or_labels([top.cell(first), *below[0]], below[1]):
        raise _unclear(table, top, "has no header, and its first column may hold ids or labels")
    if count == 2 and table.is_csv and not needs_targets and table.delimiter_is_punctuation:
        raise InputError(
            f"{table.path}: each line may be one text, or two columns, as in {table.shown(top)}. "
            "Name the file .txt if it is one text. If not, set `source_field` to 0."
        )
    if count == 1 and not table.is_csv:  # a row may still bring a target
        return Columns([first], [first + 1], first + 2)
    return Columns([first], indices[1:], first + count)


def role_of(name: str) -> Optional[str]:
    roles = {"id": ID_NAME, "source": _SOURCE_NAME, "target": TARGET_NAME, "either": _LANGUAGE}
    return next((role for role, pattern in roles.items() if pattern.fullmatch(name)), None)


def _has_roles(rows: List[Row]) -> bool:
    return any(len(row.cells) == 2 and all(map(role_of, row.cells)) for row in rows[:HEADER_ROWS])


def _may_be_a_header(cells: List[str], below: List[List[str]], strict: bool) -> bool:
    if len(cells) == 1 and all(map(role_of, re.split("[,;]", cells[0]))):
        return True  # a CSV file under another name
    if any(_words([cell]) > 3 or _SENTENCE_END.search(cell) for cell in cells):
        return False
    has_label = len(cells) == 2 and cells[1] in below[1]  # since it comes again
    if role_of(cells[0]) or (not has_label and (strict or role_of(cells[-1]))):
        return True
    if has_label:
        return False
    if any(map(_stands_out, cells, below)):
        return True
    if _words(cells) == 1 and max(map(_words, below)) >= 3:
        return True
    return any(len(column) > 1 and all(map(_SENTENCE_END.search, column)) for column in below)


def _stands_out(cell: str, column: List[str]) -> bool:
    """As a name does above numbers, above labels that all come again, or above lower case."""
    counts = Counter(column)
    are_labels = len(counts) > 1 and min(counts.values()) > 2 and cell not in counts
    kinds = (_NUMBER.fullmatch, str.islower) if len(column) > 4 else ()
    return are_labels or any(all(map(kind, column)) and not kind(cell) for kind in kinds)


def _may_be_ids_or_labels(firsts: List[str], seconds: List[str]) -> bool:
    firsts = list(filter(None, firsts))
    if len(firsts) > 1 and all(map(_NUMBER.fullmatch, firsts)):
        return True
    repeats = 2 * len(set(firsts)) <= len(firsts)
    are_words = _words(firsts) == 1 and not any(map(_SENTENCE_END.search, firsts))
    return repeats and are_words and _words(seconds) >= 3


def _words(cells: Sequence[str]) -> float:
    return median([cell.count(" ") + 1 for cell in cells] or [0])


def _listed(fields: Sequence[FieldName]) -> str:
    return " and ".join(map(repr, fields))


def _unclear(table: Table, row: Row, problem: str, lacks_targets: bool = False) -> InputError:
    remedy = (
        "Set `source_field` (--source-field), and for training and scoring `target_field`, to "
        "names from the header, or to column numbers from 0 if every row is data. A "
        "`source_template` takes the same names."
    )
    if lacks_targets:
        remedy = (
            "Each source needs a target. The delimiter is a comma or a semicolon in a .csv file "
            "and a tab in any other; JSON needs the extension .json or .jsonl, parallel files "
            "need the reader's `source_suffix` and `target_suffix`, and raw text `span_corruption`."
        )
    cells = ", ".join(excerpt(cell, 40) for cell in row.cells[: min(row.width, 50)])
    return InputError(f"{table.path} {problem}. The columns of line {row.line}: {cells}. {remedy}")
