"""Spreadsheet files: the cells of a sheet, and a copy of the file with one more column."""

from contextlib import contextmanager
from typing import Any, Iterator, List

from allennlp_t5heads.data.lines import extension
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_workbook(path: PathLike) -> bool:
    return extension(path) in WORKBOOK_EXTENSIONS


def sheet_names(path: PathLike) -> List[str]:
    """The sheets that a user sees, and that hold something."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    with _opened(path) as workbook:
        return [
            sheet.name
            for sheet in workbook.sheets_metadata
            if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            and workbook.get_sheet_by_name(sheet.name).height
        ]


def sheet_rows(path: PathLike, sheet: str) -> Iterator[List[Any]]:
    """The values from A1 on. A formula gives its stored result."""
    with _opened(path) as workbook:
        if sheet not in workbook.sheet_names:
            names = ", ".join(map(repr, workbook.sheet_names))
            raise InputError(f"`sheet` is {sheet!r}, but the sheets of {path} are {names}.")
        rows = workbook.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    # A workbook stores every number as a float.
    return ([int(v) if isinstance(v, float) and v.is_integer() else v for v in row] for row in rows)


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open(path, "rb") as file:
            yield CalamineWorkbook.from_filelike(file)
    except (CalamineError, OSError) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, without a "
            "password. Text with commas or tabs needs the extension .csv or .tsv."
        ) from None
