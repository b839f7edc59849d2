"""A task on a table: the requests that it makes, and the table with their answers."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from inferenceflow.tables import formats
from inferenceflow.tables.answers import Answer
from inferenceflow.tables.attaching import Attacher
from inferenceflow.tables.columns import NewColumns
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.formats.delimited import DelimitedTable
from inferenceflow.tables.images import (
    ImageCell,
    ImageFile,
    UnsendableError,
    has_image_suffix,
    holds_image,
    images_in,
)
from inferenceflow.tables.outcomes import Outcomes, custom_id
from inferenceflow.tables.prompt import Content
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
        self._prompt = task.bind(table.columns, table.image_columns)
        self._new = NewColumns(task, table.unique_columns())
        self.new_columns = self._new.columns
        self.has_images = False
        self.request_count, self._last_row = self._check_rows()
        self.gap_count = 0  # Once read: answers that did not fit, and images that were not sent.

    def prompts(self, *, whole_rows: bool = False) -> Iterator[tuple[Row, Content | None]]:
        """Yield each row with its prompt, or with None if the prompt's columns are empty."""
        sent, used = 0, self._prompt.columns
        for row in self.table.rows(None if whole_rows else used):
            cells = {index: self._cell(row, index) for index in used}
            if all(map(_is_empty, cells.values())):
                yield row, None
                continue
            yield row, self._prompt.fill(cells)
            if (sent := sent + 1) == self._sample:
                break

    def write_requests(
        self, path: Path, *, model: str | None = None, attacher: Attacher | None = None
    ) -> None:
        """Write a batch file. Blank lines keep each request on the line of its row's number."""
        line, named, attacher = 1, {"model": model} if model else {}, attacher or Attacher()
        with path.open("w", encoding="ascii") as file:
            for row, prompt in self.prompts():
                file.write("\n" * (row.number - line))
                if prompt is not None:
                    with contextlib.suppress(UnsendableError):
                        parts = self._with_files(prompt)
                        content = parts if isinstance(parts, str) else attacher.parts(parts)
                        head = {"custom_id": custom_id(row.number), "method": "POST"}
                        body = named | self.task.body(content)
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
        truncated = unfit = unsent = 0
        with contextlib.closing(Outcomes(outcomes)) as found:
            for row, prompt in self.prompts(whole_rows=whole_rows):
                outcome = None if prompt is None else found.of_row(row.number)
                if outcome:
                    answer = Answer.of(outcome)
                elif prompt is not None and (problem := self._problem(prompt)):
                    answer, unsent = Answer(error=f"Not sent: {problem}."), unsent + 1
                else:
                    answer = _NOT_SENT if prompt is None else _NO_OUTCOME
                values = self._new.values(answer)
                truncated += answer.is_truncated
                unfit += bool(values[-1] and not answer.error)
                yield row, values
        self.gap_count = unfit + unsent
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

    def _cell(self, row: Row, index: int) -> str | ImageCell:
        cell = row.cell(index)
        if isinstance(cell, str) and not self._prompt.image_columns:  # The usual case, quickly.
            return cell
        if self.task.embed is None and holds_image(cell):
            return ImageCell(cell)
        if index not in self._prompt.image_columns:
            return as_text(cell)
        is_empty = not isinstance(cell, bytes) and as_text(cell).strip() in ("", "[]")
        return "" if is_empty else ImageCell(cell)

    def _with_files(self, prompt: Content) -> str | list[str | ImageFile]:
        """Find the files of a prompt's images. Raises UnsendableError."""
        if isinstance(prompt, str) and not self._prompt.image_columns:
            return prompt
        parts: list[str | ImageFile] = []
        for each in [] if isinstance(prompt, str) else prompt:
            parts += [each] if isinstance(each, str) else images_in(each.value, self.table.files)
        if not any(isinstance(part, ImageFile) for part in parts):  # The model would invent one.
            raise UnsendableError("no image is given")
        return parts

    def _problem(self, prompt: Content) -> str:
        """Say why a prompt's images cannot be sent, if they cannot."""
        try:
            self._with_files(prompt)
        except UnsendableError as error:
            return str(error)
        return ""

    def _check_rows(self) -> tuple[int, int]:
        """Refuse an unusable table, and warn of odd rows. Count the requests and the rows."""
        empty = _Rows("Not sent, since the prompt's columns are empty")
        partial = _Rows("Sent with one of the prompt's columns empty")
        overlong = _Rows("Wider than the header, so a separator may lack quotes")
        unsendable = _Rows("Not sent, since an image is missing or cannot be read")
        only_named = _Rows(
            "The model gets only a file's name, unless --images names its column or the file is"
            " uploaded with the table"
        )
        requests, last_row, first_problem = 0, 0, ""
        for row, prompt in self.prompts():
            last_row = row.number
            cells = [(row.cell(index), self._cell(row, index)) for index in self._prompt.columns]
            _refuse_unreadable(row, cells)
            if prompt is None:
                if not self.table.is_spacer(row):
                    empty.add(row)
            elif problem := self._problem(prompt):
                unsendable.add(row)
                first_problem = first_problem or f"In row {row.number}, {problem}"
            else:
                requests += 1
                self.has_images |= isinstance(prompt, list)
                if any(_is_empty(used) for _, used in cells):
                    partial.add(row)
                if isinstance(prompt, str) and any(has_image_suffix(used) for _, used in cells):
                    only_named.add(row)
            if self.table.overflow and not is_blank(row.cells[len(self.table.columns) :]):
                overlong.add(row)
        if not requests:
            raise TableError(
                f"No row can be sent. {first_problem}."
                if first_problem
                else "It has no row with text to send."
            )
        for rows in (empty, partial, overlong):
            if rows.count:
                self._warn(str(rows))
        if unsendable.count:
            self._warn(f"{unsendable}. {first_problem}")
        if only_named.count > requests // 2:
            self._warn(str(only_named))
        return requests, last_row


def _is_empty(part: str | ImageCell) -> bool:
    return isinstance(part, str) and not part.strip()


def _refuse_unreadable(row: Row, cells: list[tuple[Any, str | ImageCell]]) -> None:
    for cell, used in cells:
        if isinstance(cell, Unreadable):
            raise TableError(f"Row {row.number} has {cell.cause}.")
        parts = cell.values() if isinstance(cell, dict) else [cell]
        if isinstance(used, str) and any(isinstance(part, bytes) for part in parts):
            raise TableError(
                f"Row {row.number} has binary data where the prompt needs text.",
                hint="If it is an image or a PDF, name its column with --images.",
            )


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
