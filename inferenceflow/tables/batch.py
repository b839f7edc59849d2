"""A task on a table: the requests that it makes, and the table with their answers."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from inferenceflow.tables import formats
from inferenceflow.tables.answers import Answer
from inferenceflow.tables.columns import NewColumns
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.formats.delimited import DelimitedTable
from inferenceflow.tables.outcomes import Outcomes, custom_id
from inferenceflow.tables.results import AnsweredRow, Results
from inferenceflow.tables.table import Row, Table, Unreadable, Warn, as_text, is_blank
from inferenceflow.tables.task import Task

_NOT_SENT = Answer(error="Not sent: the prompt's columns are empty.")
_NO_OUTCOME = Answer(error="The batch gave no outcome for this row.")


class TableBatch:
    def __init__(self, table: Table, task: Task, *, sample: int | None = None, warn: Warn) -> None:
        """Check the task against the table. `sample` takes only so many rows that are sent."""
        if isinstance(table, DelimitedTable) and not table.is_csv:
            task = task.for_lines()
        self.table, self.task, self._sample, self._warn = table, task, sample, warn
        self._prompt = task.bind(table.columns)
        self._new = NewColumns(task, table.unique_columns())
        self.new_columns = self._new.columns
        self.request_count, self._last_row = self._check_rows()
        self.unfit_count = 0  # Answers that did not fit the schema or the choices, once read.

    def prompts(self, *, whole_rows: bool = False) -> Iterator[tuple[Row, str | None]]:
        """Yield each row with its prompt, or with None if it is not sent."""
        sent, used = 0, self._prompt.columns
        for row in self.table.rows(None if whole_rows else used):
            cells = {index: as_text(row.cell(index)) for index in used}
            if not any(text.strip() for text in cells.values()):
                yield row, None
                continue
            yield row, self._prompt.fill(cells)
            if (sent := sent + 1) == self._sample:
                break

    def write_requests(self, path: Path, *, model: str | None = None) -> None:
        """Write a batch file. Blank lines keep each request on the line of its row's number."""
        line, named = 1, {"model": model} if model else {}
        with path.open("w", encoding="ascii") as file:
            for row, prompt in self.prompts():
                file.write("\n" * (row.number - line))
                if prompt is not None:
                    head = {"custom_id": custom_id(row.number), "method": "POST"}
                    body = named | self.task.body(prompt)
                    file.write(json.dumps(head | {"url": self.task.endpoint, "body": body}))
                file.write("\n")
                line = row.number + 1

    def check_output(self, format: str) -> None:
        """Refuse a format that cannot hold the results, before they are paid for."""
        width = len(self.table.unique_columns()) + len(self.new_columns)
        formats.check_size(format, rows=self._last_row, columns=width)

    def answered(
        self, outcomes: Iterable[bytes], *, whole_rows: bool = True
    ) -> Iterator[AnsweredRow]:
        """Yield each row with its new values. `outcomes` are the lines of the result files."""
        truncated = unfit = 0
        with contextlib.closing(Outcomes(outcomes)) as found:
            for row, prompt in self.prompts(whole_rows=whole_rows):
                outcome = None if prompt is None else found.of_row(row.number)
                missing = _NOT_SENT if prompt is None else _NO_OUTCOME
                answer = Answer.of(outcome) if outcome else missing
                values = self._new.values(answer)
                truncated += answer.is_truncated
                unfit += bool(values[-1] and not answer.error)
                yield row, values
        self.unfit_count = unfit
        if truncated:
            self._warn(f"{truncated:,} answer(s) were cut at the output limit; raise it for more")
        if unfit:
            error = self.new_columns[-1].name
            self._warn(f"{unfit:,} answer(s) could not be read; their text is in column {error!r}")

    def write_results(
        self, outcomes: Iterable[bytes], file: IO[bytes], format: str | None = None
    ) -> None:
        """Write the table with its answers, in its own format unless another is given."""
        results = Results(self.table, self.new_columns, self.answered(outcomes), self._warn)
        formats.write(results, file, format or self.table.format)

    def _check_rows(self) -> tuple[int, int]:
        """Refuse an unusable table, and warn of odd rows. Count the requests and the rows."""
        empty = _Rows("Not sent, since the prompt's columns are empty")
        partial = _Rows("Sent with one of the prompt's columns empty")
        overlong = _Rows("Wider than the header, so a separator may lack quotes")
        requests = last_row = 0
        for row, prompt in self.prompts():
            cells = [row.cell(index) for index in self._prompt.columns]
            _refuse_unreadable(row, cells)
            requests, last_row = requests + (prompt is not None), row.number
            if prompt is None and not self.table.is_spacer(row):
                empty.add(row)
            if prompt is not None and any(is_blank([cell]) for cell in cells):
                partial.add(row)
            if self.table.overflow and not is_blank(row.cells[len(self.table.columns) :]):
                overlong.add(row)
        if not requests:
            raise TableError("It has no row with text to send.")
        for rows in (empty, partial, overlong):
            if rows.count:
                self._warn(str(rows))
        return requests, last_row


def _refuse_unreadable(row: Row, cells: list[Any]) -> None:
    for cell in cells:
        if isinstance(cell, Unreadable):
            raise TableError(f"Row {row.number} has {cell.cause}.")
        parts = cell.values() if isinstance(cell, dict) else [cell]  # An image is a struct.
        if any(isinstance(part, bytes) for part in parts):
            raise TableError(f"Row {row.number} has binary data where the prompt needs text.")


@dataclass
class _Rows:
    """Counts the rows that a warning is about, and lists the first few."""

    warning: str
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.count += 1
        if self.count <= 5:
            self.first.append(row.number)

    def __str__(self) -> str:
        noun, more = "rows" if self.count > 1 else "row", self.count - len(self.first)
        listing = ", ".join(map(str, self.first)) + (f" and {more:,} more" if more else "")
        return f"{self.warning}: {noun} {listing}"
