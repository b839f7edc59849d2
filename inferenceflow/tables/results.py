"""A table with its answers, as each format's writer takes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inferenceflow.tables.columns import Column
from inferenceflow.tables.table import Row, Table, Warn

AnsweredRow = tuple[Row, list[Any]]  # A row, and its value in each new column.


@dataclass(frozen=True)
class Results:
    table: Table
    new_columns: list[Column]
    rows: Iterator[AnsweredRow]
    warn: Warn

    @property
    def new_names(self) -> list[str]:
        return [column.name for column in self.new_columns]

    def data_rows(self) -> Iterator[AnsweredRow]:
        return (each for each in self.rows if not self.table.is_spacer(each[0]))
