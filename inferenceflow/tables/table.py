"""What every kind of table offers, whether it is a file or a data frame."""

import abc
import base64
import datetime
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from inferenceflow.tables.images import Files

Warn = Callable[[str], None]  # Tells the user of something odd that does not stop the work.
Fits = Callable[[list[str]], bool]  # Whether a header has the columns that the task needs.


@dataclass(frozen=True)
class Unreadable:
    """A cell whose value is unknown. It can be copied, but not put in a prompt."""

    text: str
    cause: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # From 1, as the user's own program counts: a sheet's row, or a file's line.
    cells: Sequence[Any]  # There may be fewer or more than the table has columns.
    original: Any = None  # What the format needs to write the row back unchanged.

    def cell(self, index: int) -> Any:
        return self.cells[index] if index < len(self.cells) else None


class Table(abc.ABC):
    format: str  # The suffix, without its dot, of a file that keeps this table as it is.
    columns: list[str]
    overflow = 0  # How many cells the widest row has beyond the columns.
    files = Files()  # Those that its cells may name.
    image_columns: tuple[int, ...] = ()  # Those known to name files, as a folder's column does.

    @abc.abstractmethod
    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        """Yield the rows below the header. Cells in columns other than `only` may be left None."""

    def titles(self) -> list[Row]:
        """Return the rows above the header."""
        return []

    def is_spacer(self, row: Row) -> bool:
        """Whether the row is a blank one of a sheet, which is layout and not data."""
        return False

    def padded(self, cells: Sequence[Any]) -> list[Any]:
        width = len(self.columns) + self.overflow
        return [*cells[:width], *[None] * (width - len(cells))]

    def unique_columns(self) -> list[str]:
        """Name every column, each differently, for the formats that need that."""
        names: dict[str, None] = {}
        for position, given in enumerate(self.padded(self.columns), 1):
            name = given or f"column_{position}"
            names[next(each for each in numbered(name) if each not in names)] = None
        return list(names)


def numbered(name: str) -> Iterator[str]:
    """Yield `name`, `name_2`, `name_3` and so on."""
    yield name
    yield from (f"{name}_{number}" for number in itertools.count(2))


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(as_text(cell).strip() for cell in cells)


def filled_columns(cells: Sequence[Any]) -> list[int]:
    return [index for index, cell in enumerate(cells) if not is_blank([cell])]


def possible_headers(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield each row that is fuller, or reaches further, than all those above it."""
    fullest, furthest = 0, -1
    for row in rows:
        if (filled := filled_columns(row.cells)) and (
            len(filled) > fullest or filled[-1] > furthest
        ):
            yield row
            fullest, furthest = max(fullest, len(filled)), max(furthest, filled[-1])


def as_text(value: Any) -> str:
    """Write a cell as it appears in a prompt or a CSV."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | list | tuple | dict):
        return as_json(value)
    plain = _plain(value)
    return as_json(plain) if isinstance(plain, bool | list) else str(plain)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    """Convert a value that JSON has no type for."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's values have it.
