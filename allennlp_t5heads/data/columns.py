"""Which row of a table is its header, and which columns hold the source and the targets."""

import re
from statistics import median
from typing import List, NamedTuple, Optional, Sequence

from allennlp_t5heads.data.lines import excerpt
from allennlp_t5heads.data.records import FieldName
from allennlp_t5heads.data.tables import HEADER_ROWS, Row, Table, find_header, usual_width
from allennlp_t5heads.errors import InputError

_ID_NAME = re.compile(r"|#|id|idx|index|no\.|row|uid|uuid|key|unnamed: 0|\w+[ _]id", re.IGNORECASE)
# What people call their columns. "it" and "no" are left out, because they are also sentences.
_USUAL_NAME = re.compile(
    "(source|src|target|tgt|trg|input|output|text|label|category|class|intent|sentence|question"
    "|answer|prompt|response|completion|article|document|summary|translation|reference|english"
    "|german|french|spanish|italian|russian|chinese|japanese|arabic|hindi|en|de|fr|es|pt|nl|ru|zh"
    r"|ja|ko|ar|ro|cs|pl|tr|fi|sv|eng|deu|fra|spa)s?([ _-]?\d|[ _-]text|[_-]\w+)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"-?\d+([.,]\d+)?[.)]?")
_SET_FIELDS = (
    "Set the reader's `source_field` and `target_field` to column names or numbers from 0."
)


class Columns(NamedTuple):
    indices: List[int]  # the source's fields, then the targets
    width: int  # the most cells that a row may fill
    header: Optional[Row] = None
    doubt: str = ""  # a warning, where the table could also be read in another way

    def texts(self, table: Table, row: Row) -> List[str]:
        """The cells of these columns. Editors strip trailing tabs, so a row may be short."""
        if row.width > self.width:
            raise _too_wide(table, row, self.width)
        return [row.cells[index] if index < len(row.cells) else "" for index in self.indices]


def find_columns(
    table: Table, sources: Sequence[FieldName], targets: Sequence[FieldName], needs_targets: bool
) -> Columns:
    """Locate the fields by a header, by their numbers, or as the only two columns."""
    fields = [*sources, *targets]
    names = [name for name in fields if isinstance(name, str)]
    rows = [row for row in table.opening if row.width]
    header = find_header(table.opening, names)
    if header is None and not needs_targets:
        header = _header_of_sources(table, [name for name in sources if isinstance(name, str)])
    if header is not None:
        return _named_columns(table, sources, targets, header)
    if not rows:
        return Columns([0] * len(sources), 1)

    width = usual_width(rows)
    if not names:
        # Empty cells count here: a column of notes may be filled on a few rows only.
        full_width = max(width, min(len(row.cells) for row in rows))
        if max(map(int, fields if needs_targets else sources)) < full_width:
            return Columns(list(map(int, fields)), full_width)
    if len(sources) == 1 and not needs_targets and table.is_csv:
        if any(len(row.cells) == 1 for row in rows):
            width = 1  # so a second cell is a comma that was not quoted
    # Columns that are empty throughout are an indentation.
    first = min(next(index for index, cell in enumerate(row.cells) if cell) for row in rows)
    if len(sources) == 1 and names and width - first == 2:
        return _two_columns(table, rows, first, needs_targets)
    if len(sources) == 1 and width - first <= 1 and not needs_targets:
        return _one_column(table, rows[0], first)
    raise _not_found(table, fields, rows[0], width - first)


def _header_of_sources(table: Table, names: List[str]) -> Optional[Row]:
    """A header without the targets' names. Below a row of data, "source" is only a word."""
    header = find_header(table.opening, names)
    if header is None:
        return None
    above = table.opening[: table.opening.index(header)]
    return None if above and above[-1].width >= header.width else header


def _named_columns(
    table: Table, sources: Sequence[FieldName], targets: Sequence[FieldName], header: Row
) -> Columns:
    found = [[f] if isinstance(f, int) else header.columns(f) for f in (*sources, *targets)]
    for name, same in zip(sources, found):
        if len(same) > 1:
            raise InputError(
                f"{table.path}, line {header.line}: several columns are named {name!r}. "
                "Rename all but one."
            )
    others = [cell for cell in header.cells[1 : header.width] if not _ID_NAME.fullmatch(cell)]
    may_be_a_pair = header.width == 2 and found[0] == [0] and not any(found[1:])
    doubtful = may_be_a_pair and not _has_usual_names(others)
    # Target columns of one name are several references.
    indices = [index for same in found for index in same]
    return Columns(indices, header.width, header, _taken_for_header(table, header) * doubtful)


def _one_column(table: Table, top: Row, first: int) -> Columns:
    """Sources alone, though a row of a TSV file may still bring a target."""
    columns = Columns([first, first + 1], 1 if table.is_csv else first + 2)
    if _has_usual_names(top.cells[first : first + 1]):
        return columns._replace(header=top, doubt=_taken_for_header(table, top))
    if not table.is_csv and all(map(_is_name, re.split("[,;]", "".join(top.cells)))):
        doubt = (
            f"{_shown(table, top)} looks like a header, but is read as one source. Name the file "
            ".csv if commas or semicolons divide its columns, and set the reader's `source_field`."
        )
        return columns._replace(doubt=doubt)
    return columns


def _two_columns(table: Table, rows: List[Row], first: int, needs_targets: bool) -> Columns:
    """Source and target, unless the first row is a header with other names than the reader's."""
    columns = Columns([first, first + 1], first + 2)
    top, *others = (row for row in rows if row.width > first + 1)
    names = top.cells[first : first + 2]
    sources = [row.cells[first] for row in others]
    numbered = bool(sources) and all(map(_NUMBER.fullmatch, sources))
    if _ID_NAME.fullmatch(names[0]) and (numbered or _has_usual_names(names[1:])):
        if needs_targets:
            raise _not_found(table, ["source", "target"], top, 2)
        doubt = (
            f"The first column holds ids, so the sources are those headed {names[1]!r}. "
            "Set the reader's `source_field` to confirm that, or to choose another."
        )
        return Columns([first + 1], first + 2, top, doubt)
    if _has_usual_names(names):
        return columns._replace(header=top, doubt=_taken_for_header(table, top))
    doubt = ""
    is_label = all(re.fullmatch(r"[\w-]*", name) for name in names)
    over_sentences = bool(sources) and median(source.count(" ") for source in sources) >= 2
    if numbered:
        doubt = f"The sources are all numbers, as ids would be. {_SET_FIELDS}"
    elif is_label and (over_sentences or _is_name(names[0]) or _ID_NAME.fullmatch(names[1])):
        doubt = f"{_shown(table, top)} looks like a header, but is read as data. {_SET_FIELDS}"
    elif table.is_csv and not needs_targets and table.delimiter_is_punctuation:
        doubt = (
            f"Each source ends at its first {table.delimiter!r}. If a line is one text, name the "
            "file .txt; if there are two columns, set the reader's `source_field` to 0."
        )
    return columns._replace(doubt=doubt)


def _has_usual_names(cells: Sequence[str]) -> bool:
    return all(map(_USUAL_NAME.fullmatch, cells))


def _is_name(cell: str) -> bool:
    return bool(_USUAL_NAME.fullmatch(cell) or _ID_NAME.fullmatch(cell))


def _shown(table: Table, row: Row, length: int = 120) -> str:
    return excerpt(table.delimiter.join(row.cells), length)


def _taken_for_header(table: Table, row: Row) -> str:
    return (
        f"{_shown(table, row)} is taken for a header, with the source first. Set the reader's "
        "`source_field` and `target_field` to its names, or to 0 and 1 if it is data."
    )


def _not_found(table: Table, fields: Sequence[FieldName], first: Row, width: int) -> InputError:
    wanted = " and ".join(map(repr, fields))
    if all(isinstance(name, int) for name in fields):
        cause = f"too few for the columns {wanted}"
    else:
        cause = f"and none of its first {HEADER_ROWS} rows is a header with {wanted}"
    remedy = f"{_SET_FIELDS} A `source_template` takes the same names."
    if width == 1:
        remedy = (
            "Each source needs a target. The delimiter is a comma or a semicolon in a .csv file "
            "and a tab in any other; JSON needs the extension .json or .jsonl, parallel files "
            "need the reader's `source_suffix` and `target_suffix`, and raw text `span_corruption`."
        )
    return InputError(
        f"{table.path} has {width} column(s), {cause}. "
        f"Its line {first.line} is {_shown(table, first, 300)}. {remedy}"
    )


def _too_wide(table: Table, row: Row, width: int) -> InputError:
    if not table.quoted:
        remedy = "Remove the stray tab, or set `quoting: true` if such texts are in quotes."
    else:
        remedy = f"Put a text that holds {table.delimiter!r} in double quotes."
        remedy += " Or name the file .txt, if each line is one text." * (width == 1)
    return InputError(
        f"{table.path}, line {row.line}: the row has {row.width} columns where the table has "
        f"{width}: {_shown(table, row)}. {remedy}"
    )
