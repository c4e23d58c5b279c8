"""Spreadsheet files: the cells of a sheet, and a copy of the file with one more column."""

import datetime
import math
import posixpath
import re
import zipfile
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Set, Tuple
from xml.dom import minidom

from allennlp_t5heads.compat import unescaped_cell
from allennlp_t5heads.data.lines import extension
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
WRITABLE_EXTENSIONS = (".xlsx", ".xlsm")  # zip files of XML
_CELL_LIMIT = 32_767  # characters
# What XML cannot hold is stored as _xHHHH_, and so is the start of a text that looks like that.
_ESCAPED = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NO_RESULT = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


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
    return (list(map(_as_typed, row)) for row in rows)


def _as_typed(value: Any) -> Any:
    """A workbook stores every number as a float."""
    if isinstance(value, str):
        return unescaped_cell(value) if "_x" in value else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def uncalculated_cells(path: PathLike, sheet: str) -> Set[Tuple[int, int]]:
    """The line and column of each formula without a result, as programs write them."""
    from openpyxl.utils import column_index_from_string

    if extension(path) not in WRITABLE_EXTENSIONS:
        return set()
    with zipfile.ZipFile(path) as archive:
        found = _NO_RESULT.findall(archive.read(_member_of(archive, sheet)))
    return {(int(line), column_index_from_string(name.decode()) - 1) for name, line in found}


def write_workbook(output: Any, rows: Iterable[List[Any]], as_text: Callable[[Any], str]) -> None:
    """A new workbook. A value that a sheet would change becomes its text."""
    import openpyxl

    workbook = openpyxl.Workbook()
    for line, row in enumerate(rows, start=1):
        for column, value in enumerate(row, start=1):
            is_number = isinstance(value, (int, float)) and math.isfinite(value)
            is_date = isinstance(value, datetime.date) and not getattr(value, "tzinfo", None)
            if is_date or (is_number and abs(value) < 1e15):
                workbook.active.cell(line, column, value)
            elif as_text(value):
                # The type keeps a text such as =A1 from becoming a formula.
                workbook.active.cell(line, column, _stored(as_text(value), line)).data_type = "s"
    workbook.save(output)


def copy_with_column(
    path: PathLike, sheet: str, output: Any, texts: Dict[int, Any], header: Optional[int]
) -> None:
    """Add `texts` or numbers, by line, after the sheet's last column.

    Only the sheet's own XML is edited. Saving through openpyxl would drop the results of formulas,
    and charts and pictures.
    """
    from openpyxl.utils import get_column_letter

    with zipfile.ZipFile(path) as archive:
        member = _member_of(archive, sheet)
        document = minidom.parseString(archive.read(member))
        rows = dict(_numbered(_elements(document, "row")))
        cells = {line: dict(_numbered(_elements(row, "c"))) for line, row in rows.items()}
        filled = (n for row in cells.values() for n, cell in row.items() if cell.hasChildNodes())
        column = max(filled, default=0) + 1
        for line, text in texts.items():
            cell = _new_cell(rows[line], text, line)
            cell.setAttribute("r", f"{get_column_letter(column)}{line}")
            # From here on a row may have cells that hold nothing but a style.
            later = [old for number, old in cells[line].items() if number >= column]
            rows[line].insertBefore(cell, later[0] if later else None)
            if column in cells[line]:
                rows[line].removeChild(cells[line][column])
            style = cells[line].get(column - 1) if line == header else None
            if style is not None and style.hasAttribute("s"):
                cell.setAttribute("s", style.getAttribute("s"))
            if rows[line].hasAttribute("spans"):
                rows[line].removeAttribute("spans")
        for size in _elements(document, "dimension"):
            last = max([column, *(number for row in cells.values() for number in row)])
            size.setAttribute("ref", f"A1:{get_column_letter(last)}{max(rows, default=1)}")
        with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as copy:
            for name in archive.namelist():
                copy.writestr(
                    name, document.toxml("utf-8") if name == member else archive.read(name)
                )


def _member_of(archive: zipfile.ZipFile, sheet: str) -> str:
    """The name of a sheet's file within the workbook's."""
    book, links = (
        minidom.parseString(archive.read(name))
        for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
    )
    about = next(each for each in _elements(book, "sheet") if each.getAttribute("name") == sheet)
    key = next(value for name, value in about.attributes.items() if name.endswith(":id"))
    link = next(each for each in _elements(links, "Relationship") if each.getAttribute("Id") == key)
    return posixpath.normpath(posixpath.join("/xl", link.getAttribute("Target"))).lstrip("/")


def _elements(parent: Any, name: str) -> List[Any]:
    return parent.getElementsByTagNameNS(parent.namespaceURI or "*", name)


def _numbered(elements: List[Any]) -> Iterator[Tuple[int, Any]]:
    """Rows by line, or cells by column, from 1. One that has no address follows the one before."""
    from openpyxl.utils import column_index_from_string

    number = 0
    for element in elements:
        address = element.getAttribute("r") or str(number + 1)
        letters = address.rstrip("0123456789")
        number = column_index_from_string(letters) if letters else int(address)
        yield number, element


def _new_cell(row: Any, value: Any, line: int) -> Any:
    document, prefix = row.ownerDocument, row.tagName[: -len("row")]
    cell, inline, text, number = (document.createElement(prefix + n) for n in ("c", "is", "t", "v"))
    if isinstance(value, str):
        cell.setAttribute("t", "inlineStr")
        text.setAttribute("xml:space", "preserve")
        cell.appendChild(inline).appendChild(text)
        text.appendChild(document.createTextNode(_stored(value, line)))
    else:
        cell.setAttribute("t", "b" if isinstance(value, bool) else "n")
        cell.appendChild(number).appendChild(document.createTextNode(str(+value)))
    return cell


def _stored(text: str, line: int) -> str:
    text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text) > _CELL_LIMIT:
        raise InputError(
            f"Row {line} has a text of {len(text):,} characters, and a workbook's cell holds "
            f"{_CELL_LIMIT:,}. Name the output .csv or .jsonl."
        )
    return text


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
