"""Finds a file's separator and header row, preferring those that give the prompt's columns.

Counting separators, as `csv.Sniffer` does, goes wrong on prose, which is full of commas.
"""

import contextlib
import csv
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.table import Fits, Row, is_blank, possible_headers

# No decoded text holds a surrogate. With one column, every comma and semicolon is part of a cell.
NO_SEPARATOR = "\ud800"
_SEPARATORS = (NO_SEPARATOR, ",", ";", "\t", "|")
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_SAMPLE_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Layout:
    header: list[str]
    separator: str = NO_SEPARATOR
    header_row: int = 0  # From 1, as a spreadsheet counts; 0 for plain lines.
    declared: bool = False  # By a first line such as `sep=;`, which is no row.
    quoted: bool = True
    spaced: bool = False  # A space follows each separator.

    def rows(self, path: Path) -> Iterator[list[str]]:
        csv.field_size_limit(sys.maxsize)
        with path.open(encoding="utf-8", newline="") as file:
            reader = csv.reader(
                itertools.islice(file, self.declared, None),
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                skipinitialspace=self.spaced,
                strict=True,  # Else one stray quote would swallow the rows that follow it.
            )
            lines_read = 0
            try:
                for row in reader:
                    lines_read = reader.line_num
                    yield row
            except csv.Error:
                raise TableError(
                    f"A quoted cell that begins on line {lines_read + self.declared + 1} does not"
                    ' end as it should; close its quote, and write a quote inside it as "".'
                ) from None


PLAIN_LINES = Layout(header=["text"], quoted=False)


def find_layout(path: Path, fits: Fits, *, is_csv: bool) -> Layout:
    """Return the layout that fits the prompt, else the likeliest, for the error to list columns."""
    found = sorted(_candidates(path), key=lambda each: (each.header_row, -len(each.header)))
    if not is_csv:  # Plain lines, unless the first is a header, as in Excel's "Unicode text".
        first = [each for each in found if each.header_row == 1]
        found = [*(each for each in first if _heads_a_table(each, path)), PLAIN_LINES, *first]
    if not found:
        raise TableError("It has no header; give it a row of column names, then the rows.")
    fitting = (each for each in found if fits(each.header))
    regular = (each for each in found if _heads_a_table(each, path))
    likeliest = next(itertools.chain(fitting, regular), found[0] if is_csv else PLAIN_LINES)
    return _with_quoting(likeliest, path)


def _candidates(path: Path) -> Iterator[Layout]:
    with path.open(encoding="utf-8") as file:
        declared = _DECLARATION.fullmatch(file.readline())
    for separator in [declared[1]] if declared else _SEPARATORS:
        layout = Layout(header=[], separator=separator, declared=bool(declared))
        with contextlib.suppress(TableError):  # Under a wrong separator, quotes seem misplaced.
            yield from _headers(layout, path)


def _headers(layout: Layout, path: Path) -> Iterator[Layout]:
    """Yield candidate headers: the first row, and any that heads a table wider than those above."""
    top = itertools.starmap(Row, enumerate(itertools.islice(layout.rows(path), _SAMPLE_ROWS), 1))
    for position, row in enumerate(possible_headers(top)):
        cells = list(row.cells)
        spaced = all(cells) and len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        header = [cell.lstrip() for cell in cells] if spaced else cells
        candidate = replace(layout, header=header, header_row=row.number, spaced=spaced)
        if not position or _heads_a_table(candidate, path):
            yield candidate


def _heads_a_table(layout: Layout, path: Path) -> bool:
    """Whether the header has several columns, and most rows below it have as many."""
    votes = 0
    with contextlib.suppress(TableError):
        rows = itertools.islice(layout.rows(path), layout.header_row, 2 * _SAMPLE_ROWS)
        for row in itertools.filterfalse(is_blank, rows):
            votes += 1 if len(row) == len(layout.header) > 1 else -1
    return votes > 0


def _with_quoting(layout: Layout, path: Path) -> Layout:
    """Turn quoting off for tab-separated text that needs it off, as Google Sheets saves it."""
    try:
        all(True for _ in layout.rows(path))
    except TableError:
        unquoted = replace(layout, quoted=False)
        if layout.separator != "\t" or len({len(row) for row in unquoted.rows(path) if row}) > 1:
            raise
        return unquoted
    return layout
