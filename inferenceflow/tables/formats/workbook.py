"""Reads Excel workbooks. Parsing is slow, so a sheet is parsed once, into a file of rows."""

import contextlib
import datetime
import itertools
import pickle
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.table import (
    Fits,
    Row,
    Table,
    Unreadable,
    Warn,
    as_text,
    filled_columns,
    is_blank,
    possible_headers,
)

_TITLE_ROWS = 20


class WorkbookTable(Table):
    """Each row's `original` holds its cells' number formats."""

    format = "xlsx"

    def __init__(
        self, path: Path, *, sheet: str | None, fits: Fits, max_bytes: int | None, warn: Warn
    ) -> None:
        self.path, self._parsed = path, path.with_name("table.rows")
        with Workbook(path, max_bytes=max_bytes) as book:
            names = book.visible_sheets if sheet is None else [book.named(sheet)]
            self.sheet, self.header = _find_header(book, names, fits)
            self.columns = _names(self.header)
            self._parse(book.rows(self.sheet))
        if len(names) > 1:
            warn(f"Of the workbook's {len(names)} sheets, {self.sheet!r} is read")
        if self.header.number > 1:
            warn(f"The header is taken to be row {self.header.number}")

    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        return itertools.islice(self._all_rows(), self.header.number, None)

    def titles(self) -> list[Row]:
        return list(itertools.islice(self._all_rows(), self.header.number - 1))

    def is_spacer(self, row: Row) -> bool:
        return is_blank(row.cells)

    def _parse(self, rows: Iterator[Row]) -> None:
        with self._parsed.open("wb") as file:
            end = 0
            for row in rows:
                pickle.dump((row.number, row.cells, row.original), file)
                end = file.tell() if row.cells else end
                if row.number > self.header.number:  # Cells beyond the header: unnamed columns.
                    self.columns += [""] * (len(row.cells) - len(self.columns))
            file.truncate(end)  # Formatting can leave a million empty rows below a table.

    def _all_rows(self) -> Iterator[Row]:
        with self._parsed.open("rb") as file:
            while file.peek(1):
                yield Row(*pickle.load(file))


class Workbook(contextlib.ExitStack):
    def __init__(self, path: Path, *, max_bytes: int | None = None) -> None:
        super().__init__()
        self._path = path
        self._saved_values: Any = None  # The same workbook, loaded for its formulas' values.
        with _as_table_errors(), zipfile.ZipFile(path) as archive:
            if max_bytes and sum(each.file_size for each in archive.infolist()) > max_bytes:
                raise TableError(f"It holds more than {max_bytes:,} bytes.")
        self._book = self._load(data_only=False)
        self.states = {sheet.title: sheet.sheet_state for sheet in self._book.worksheets}
        self.visible_sheets = [name for name, state in self.states.items() if state == "visible"]

    def named(self, name: str) -> str:
        for title in self.states:
            if title.casefold().strip() == name.casefold().strip():
                return str(title)
        listing = ", ".join(map(repr, self.states))
        raise TableError(f"There is no sheet {name!r}. The sheets are: {listing}.")

    def rows(self, sheet: str) -> Iterator[Row]:
        """Yield every row. A formula gives the value that was saved with it."""
        saved: Iterator[tuple[int, Any]] | None = None
        with _as_table_errors():
            for number, cells in _cells(self._book[sheet]):
                shown = cells
                if any(cell.data_type == "f" for cell in cells):  # Only then is it parsed twice.
                    self._saved_values = self._saved_values or self._load(data_only=True)
                    saved = saved or _cells(self._saved_values[sheet])
                    shown = next(row for each, row in saved if each == number)
                values = list(map(_value, cells, shown))
                while values and values[-1] is None:
                    values.pop()
                yield Row(number, values, [cell.number_format for cell in cells[: len(values)]])

    def _load(self, *, data_only: bool) -> Any:
        with _as_table_errors(), warnings.catch_warnings(action="ignore"):  # Of unread features.
            file = self.enter_context(self._path.open("rb"))
            return openpyxl.load_workbook(file, read_only=True, data_only=data_only)


@contextlib.contextmanager
def _as_table_errors() -> Iterator[None]:
    try:
        yield
    except TableError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file.
        raise TableError(f"It is not a whole .xlsx workbook ({error}); save it as one.") from error


def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs declare a wrong size, which would hide rows.
    return enumerate(sheet.iter_rows(), 1)


def _value(cell: Any, shown: Any) -> Any:
    value = shown.value
    if cell.data_type == "f" and value is None and shown.data_type == "n":
        cause = "a formula that was never calculated; open the workbook in Excel, and save it"
        return Unreadable(getattr(cell.value, "text", cell.value), cause)
    if isinstance(value, str):
        return unescape(value)  # Such as _x000D_, for a carriage return.
    is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return value.date() if is_midnight and is_datetime(cell.number_format) == "date" else value


def _names(header: Row) -> list[str]:
    return list(map(as_text, header.cells))


def _find_header(book: Workbook, sheets: list[str], fits: Fits) -> tuple[str, Row]:
    """Return the first sheet and row that have the task's columns, else the likeliest."""
    found = [(sheet, row) for sheet in sheets for row in _headers(book.rows(sheet))]
    if not found:
        raise TableError("It has no header; give it a row of column names, then the rows.")
    return next((each for each in found if fits(_names(each[1]))), found[0])


def _headers(rows: Iterator[Row]) -> list[Row]:
    """List the possible headers, the likeliest first."""
    found = list(possible_headers(itertools.islice(rows, _TITLE_ROWS)))
    fullest = max(found, key=lambda row: len(filled_columns(row.cells)), default=Row(0, []))

    def is_title(row: Row) -> bool:
        """A header may lack some names, as for pandas' index, but it reaches the last column."""
        is_sparse = 2 * len(filled_columns(row.cells)) <= len(filled_columns(fullest.cells))
        return is_sparse and len(row.cells) < len(fullest.cells)

    return sorted(found, key=is_title)
