"""Writes a copy of a sheet, with each answer beside its row."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from inferenceflow.client.answers import Answer
from inferenceflow.client.batch_file import parse_object
from inferenceflow.client.outcomes import Exchange
from inferenceflow.client.sheets.layout import NO_SEPARATOR, PLAIN_LINES, is_blank
from inferenceflow.client.sheets.prompt import plain_name
from inferenceflow.client.sheets.sheet import Row, Sheet
from inferenceflow.output.formats import csv_text
from inferenceflow.output.terminal import say

_COLUMNS = ("answer", "finish_reason", "error")
_NOT_SENT = Answer(error="Not sent: the prompt's columns are empty.")
_NO_OUTCOME = Answer(error="The batch gave no outcome for this row.")


def write_answers(sheet: Sheet, exchanges: Iterator[Exchange], output: Path) -> None:
    separator = sheet.layout.separator.replace(NO_SEPARATOR, ",")
    # Without the BOM, Excel takes UTF-8 for the local code page.
    with output.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if output.suffix == ".tsv" else separator)
        writer.writerows(_rows(sheet, exchanges))


def _rows(sheet: Sheet, exchanges: Iterator[Exchange]) -> Iterator[list[str]]:
    layout, truncated = sheet.layout, 0

    def padded(cells: list[str]) -> list[str]:
        return (cells + [""] * sheet.width)[: sheet.width]

    rows = sheet.rows()
    yield from [row.cells for row in itertools.islice(rows, layout.header_row)][:-1]  # Titles.
    yield padded(layout.header) + _new_columns(layout.header)
    for row, answer in _paired(rows, exchanges):
        # A CSV's own cells stay as they were, but plain lines are escaped as they become cells.
        cells = list(map(csv_text, row.cells)) if layout is PLAIN_LINES else row.cells
        added = map(csv_text, (answer.text, answer.finish_reason, answer.error))
        yield cells if is_blank(cells) else [*padded(cells), *added]
        truncated += answer.is_truncated
    if truncated:
        say(f"{truncated:,} answer(s) were cut at the output limit; --max-tokens raises it")


def _paired(rows: Iterator[Row], exchanges: Iterator[Exchange]) -> Iterator[tuple[Row, Answer]]:
    """Pair rows with answers. Both are in input order, but ids are compared to rule out a shift."""
    request, outcome = next(exchanges, ({}, b""))
    for row in rows:
        if request.get("custom_id") == row.custom_id:
            yield row, Answer.of(parse_object(outcome))
            request, outcome = next(exchanges, ({}, b""))
        else:
            yield row, _NOT_SENT if row.prompt is None else _NO_OUTCOME


def _new_columns(header: list[str]) -> list[str]:
    """Name the result columns, with a number if taken, as when earlier results are the input."""
    taken = set(map(plain_name, header))
    endings = (f"_{number}" if number > 1 else "" for number in itertools.count(1))
    choices = ([name + ending for name in _COLUMNS] for ending in endings)
    return next(filter(taken.isdisjoint, choices))
