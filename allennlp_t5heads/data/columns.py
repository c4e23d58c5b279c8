"""Which columns of a table hold the source and the targets."""

from typing import List, NamedTuple, Optional, Sequence, Union

from allennlp_t5heads.data.lines import excerpt
from allennlp_t5heads.data.tables import HEADER_ROWS, Row, Table, find_header, usual_width
from allennlp_t5heads.errors import InputError

FieldName = Union[int, str]


class Columns(NamedTuple):
    indices: List[int]  # the source's, then the targets'
    width: int  # the most cells that a row may fill
    header: Optional[Row] = None

    def texts(self, table: Table, row: Row) -> List[str]:
        """The row's source and targets. Editors strip trailing tabs, so a row may be short."""
        if len(row.cells) > self.width and row.width > self.width:
            raise _too_wide(table, row, self.width)
        return [row.cells[index] if index < len(row.cells) else "" for index in self.indices]


def find_columns(table: Table, fields: Sequence[FieldName], needs_targets: bool) -> Columns:
    """Locate `fields`, the source's first: by a header, by number, or as the only two columns."""
    names = [name for name in fields if isinstance(name, str)]
    header = find_header(table.opening, names)
    if header is None and not needs_targets and isinstance(fields[0], str):
        header = find_header(table.opening, names[:1])
    if header is not None:
        return _named_columns(table, fields, header)

    rows = [row for row in table.opening if row.width]
    width = usual_width(rows)
    if not rows or (names and width == 2):
        return Columns([0, 1], 2)
    if not names:
        indices = [int(number) for number in fields]
        # Empty cells count here: a column of notes may be filled on a few rows only.
        width = max(width, min(len(row.cells) for row in rows))
        if (max(indices) if needs_targets else indices[0]) < width:
            return Columns(indices, width)
    if width == 1 and not needs_targets:
        # In a CSV file of sources alone, a second cell is a comma that was not quoted.
        return Columns([0, 1], 1 if table.is_csv and len(rows[0].cells) == 1 else 2)
    raise _not_found(table, fields, rows[0], width)


def _named_columns(table: Table, fields: Sequence[FieldName], header: Row) -> Columns:
    source, *targets = ([f] if isinstance(f, int) else header.columns(f) for f in fields)
    if len(source) > 1:
        raise InputError(
            f"{table.path}, line {header.line}: several columns are named {fields[0]!r}. "
            "Rename all but one."
        )
    # Target columns of one name are several references.
    return Columns(source + [index for same in targets for index in same], header.width, header)


def _not_found(table: Table, fields: Sequence[FieldName], first: Row, width: int) -> InputError:
    wanted = " and ".join(map(repr, fields))
    if all(isinstance(name, int) for name in fields):
        cause = f"too few for the columns {wanted}"
    else:
        cause = f"and none of its first {HEADER_ROWS} rows is a header with {wanted}"
    remedy = "Set the reader's `source_field` and `target_field` to column names or numbers from 0."
    if width == 1:
        remedy = (
            "Each source needs a target. The delimiter is a comma or a semicolon in a .csv file "
            "and a tab in any other; JSON needs the extension .json or .jsonl, and parallel files "
            "need the reader's `source_suffix` and `target_suffix`."
        )
    shown = excerpt(table.delimiter.join(first.cells), 300)
    return InputError(
        f"{table.path} has {width} column(s), {cause}. Its first row is {shown}. {remedy}"
    )


def _too_wide(table: Table, row: Row, width: int) -> InputError:
    if table.quoted:
        remedy = f"Put a text that holds {table.delimiter!r} in double quotes."
    else:
        remedy = "Remove the stray tab, or set `quoting: true` if such texts are in quotes."
    return InputError(
        f"{table.path}, line {row.line}: the row has {row.width} columns where the table has "
        f"{width}: {excerpt(table.delimiter.join(row.cells))}. {remedy}"
    )
