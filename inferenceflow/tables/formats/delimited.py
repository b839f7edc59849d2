"""CSV, TSV, and text with one prompt a line."""

import csv
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from inferenceflow.output.formats import csv_text
from inferenceflow.tables.formats.layout import NO_SEPARATOR, PLAIN_LINES, find_layout
from inferenceflow.tables.results import Results
from inferenceflow.tables.table import Fits, Row, Table, Warn, as_text, is_blank


class DelimitedTable(Table):
    def __init__(self, path: Path, suffix: str, *, fits: Fits, warn: Warn) -> None:
        self._path, self.is_csv = path, suffix in ("csv", "tsv")
        self.format = "tsv" if suffix == "tsv" else "csv"
        self.layout = find_layout(path, fits, is_csv=self.is_csv)
        self.columns = self.layout.header
        width = len(self.columns)
        wider = (len(row.cells) for row in self.rows() if not is_blank(row.cells[width:]))
        self.overflow = max(wider, default=width) - width
        if self.layout.header_row > 1:
            warn(f"The header is taken to be row {self.layout.header_row}")

    def rows(self, only: Collection[int] | None = None) -> Iterator[Row]:
        return itertools.islice(self._all_rows(), self.layout.header_row, None)

    def titles(self) -> list[Row]:
        return list(itertools.islice(self._all_rows(), self.layout.header_row))[:-1]

    def is_spacer(self, row: Row) -> bool:
        return is_blank(row.cells)

    def _all_rows(self) -> Iterator[Row]:
        return itertools.starmap(Row, enumerate(self.layout.rows(self._path), 1))


def write(results: Results, file: IO[str], *, tabs: bool) -> None:
    table = results.table
    layout = table.layout if isinstance(table, DelimitedTable) else PLAIN_LINES
    separator = "\t" if tabs else layout.separator.replace(NO_SEPARATOR, ",")

    def own(cells: Sequence[Any]) -> list[Any]:
        """A CSV's own cells stay as they were. Other text is escaped as it becomes a cell."""
        return _escaped(cells) if layout is PLAIN_LINES else list(cells)

    writer = csv.writer(file, delimiter=separator)
    writer.writerows(own(row.cells) for row in table.titles())
    writer.writerow(own(table.padded(table.columns)) + _escaped(results.new_names))
    for row, values in results.rows:
        is_spacer = table.is_spacer(row)
        writer.writerow(
            own(row.cells) if is_spacer else own(table.padded(row.cells)) + _escaped(values)
        )


def _escaped(cells: Sequence[Any]) -> list[str]:
    return [csv_text(cell) if isinstance(cell, str) else as_text(cell) for cell in cells]
