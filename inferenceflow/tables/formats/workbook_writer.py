"""Writes Excel workbooks, a row at a time. Text is always stored as text, never as a formula."""

import datetime
import decimal
import re
from collections.abc import Sequence
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from inferenceflow.tables.formats.workbook import Workbook, WorkbookTable
from inferenceflow.tables.results import Results
from inferenceflow.tables.table import Row, Unreadable, as_text

_MAX_CHARACTERS = 32_767
_CUT = " [cut: a cell holds no more]"
# What XML cannot hold, and an underscore that would be read as the start of an escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write(results: Results, file: IO[bytes]) -> None:
    book, table = openpyxl.Workbook(write_only=True), results.table
    if not isinstance(table, WorkbookTable):
        _write_results(results, _Sheet(book, "Results"), Row(1, table.columns))
    else:
        with Workbook(table.path) as original:
            for name, state in original.states.items():
                sheet = _Sheet(book, name, state, has_formats=True)
                if name == table.sheet:
                    book.active = len(book.worksheets) - 1
                    _write_results(results, sheet, table.header)
                else:
                    for row in original.rows(name):
                        sheet.append(row, row.cells)
    book.save(file)


def _write_results(results: Results, sheet: "_Sheet", header: Row) -> None:
    table = results.table
    for row in table.titles():
        sheet.append(row, row.cells)
    sheet.append(header, [*table.padded(header.cells), *results.new_names])
    for row, values in results.rows:
        sheet.append(row, row.cells if table.is_spacer(row) else table.padded(row.cells) + values)
    if sheet.cut_count:
        results.warn(
            f"{sheet.cut_count:,} cell(s) were cut at Excel's limit of {_MAX_CHARACTERS:,}"
            " characters; any other format holds them whole"
        )


class _Sheet:
    def __init__(
        self, book: Any, name: str, state: str = "visible", *, has_formats: bool = False
    ) -> None:
        self._sheet, self._has_formats = book.create_sheet(name), has_formats
        self._sheet.sheet_state = state
        self.cut_count = 0

    def append(self, row: Row, values: Sequence[Any]) -> None:
        cells = list(map(self._cell, values))
        for cell, number_format in zip(
            cells, row.original if self._has_formats else (), strict=False
        ):
            if number_format and number_format != "General":
                cell.number_format = number_format
        self._sheet.append(cells)

    def _cell(self, value: Any) -> Any:
        if isinstance(value, Unreadable):  # The workbook's own formula.
            return WriteOnlyCell(self._sheet, value.text)
        if _is_native(value):
            return WriteOnlyCell(self._sheet, value)
        text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value))
        if len(text) > _MAX_CHARACTERS:
            text, self.cut_count = text[: _MAX_CHARACTERS - len(_CUT)] + _CUT, self.cut_count + 1
        cell = WriteOnlyCell(self._sheet, text or None)
        if text:
            cell.data_type = "s"
        return cell


def _is_native(value: Any) -> bool:
    """Whether Excel has a type that holds the value. Its numbers have 15 digits."""
    match value:
        case int():
            return abs(value) < 10**15
        case float():
            return abs(value) < 1e308
        case decimal.Decimal():
            return value.is_finite() and len(value.normalize().as_tuple().digits) <= 15
        case datetime.datetime() | datetime.time() if value.tzinfo:
            return False
        case datetime.date():
            return value.year >= 1900
    return value is None or isinstance(value, datetime.time | datetime.timedelta)
