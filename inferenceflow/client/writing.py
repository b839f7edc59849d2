"""Writes a batch's results, as the API's own lines or as a table."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from inferenceflow.client import outcomes, report
from inferenceflow.client.batch_file import Line
from inferenceflow.client.inputs import working_folder
from inferenceflow.client.table_file import as_client_errors, warn
from inferenceflow.tables import formats
from inferenceflow.tables.answers import Answer
from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.columns import NewColumns
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.formats.delimited import DelimitedTable
from inferenceflow.tables.formats.records import RecordTable
from inferenceflow.tables.outcomes import Outcomes, parse_object
from inferenceflow.tables.results import Results
from inferenceflow.tables.table import numbered
from inferenceflow.tables.task import Task

API_LINES = "API lines"
API_LINES_WITH_CELLS = "API lines with cells"


def choose_format(output: Path, table: TableBatch | None) -> str:
    """Return a table format, or one of the two kinds of API lines."""
    with as_client_errors():
        asked = formats.output_format(output.name)
        if not table:
            return API_LINES if asked in (None, "json", "jsonl") else str(asked)
        table.check_output(asked or table.table.format)
    task = table.task
    is_plain = not (task.schema or task.choices or task.embed or task.new_columns)
    if is_plain and isinstance(table.table, DelimitedTable) and output.suffix.lower() == ".jsonl":
        return API_LINES_WITH_CELLS  # Programs written for 0.1 read the API's fields here.
    return asked or table.table.format


def write(
    file: IO[bytes],
    format: str,
    *,
    requests: Iterable[Line],
    results: list[Path],
    table: TableBatch | None,
) -> None:
    with as_client_errors(), working_folder() as folder:
        if format == API_LINES:
            file.writelines(raw for _, raw in outcomes.in_input_order(requests, results))
        elif not table:
            exchanges = outcomes.in_input_order(requests, results)
            _write_exchanges(exchanges, file, format, folder)
        elif format == API_LINES_WITH_CELLS:
            file.writelines(_lines_with_cells(table, results))
        else:
            table.write_results(outcomes.lines_of(results), file, format)


def _lines_with_cells(table: TableBatch, results: list[Path]) -> Iterator[bytes]:
    names = [*table.table.unique_columns(), *(column.name for column in table.new_columns[:-1])]
    with contextlib.closing(Outcomes(outcomes.lines_of(results))) as found:
        for row, values in table.answered(outcomes.lines_of(results)):
            if line := found.of_row(row.number):
                for name, cell in zip(
                    names, table.table.padded(row.cells) + values[:-1], strict=True
                ):
                    line[next(each for each in numbered(name) if each not in line)] = cell
                yield json.dumps(line).encode() + b"\n"


def _write_exchanges(
    exchanges: Iterator[outcomes.Exchange], file: IO[bytes], format: str, folder: Path
) -> None:
    """Write a table of each line's id, prompt and answer, for a batch with no table of its own."""
    prompts, answers = folder / "prompts", folder / "answers"
    tasks: set[str] = set()
    count = 0
    with prompts.open("w") as prompt_lines, answers.open("wb") as answer_lines:
        for request, raw in exchanges:
            outcome, count = parse_object(raw), count + 1
            record = {"custom_id": outcome.get("custom_id"), "prompt": report.question(request)}
            prompt_lines.write(json.dumps(record) + "\n")
            answer_lines.write(raw)
            if len(tasks) < 2 and not (answer := Answer.of(outcome)).error:
                tasks.add(json.dumps(_task_fields(request, answer)))
    table = RecordTable(prompts)
    new = NewColumns(_common_task(tasks), table.columns)
    formats.check_size(format, rows=count, columns=len(table.columns) + len(new.columns))
    with answers.open("rb") as lines:
        values = (new.values(Answer.of(parse_object(raw))) for raw in lines)
        rows = zip(table.rows(), values, strict=True)
        formats.write(Results(table, new.columns, rows, warn), file, format)


def _task_fields(request: dict[str, Any], answer: Answer) -> dict[str, Any]:
    match request:
        case {"body": {"response_format": {"json_schema": {"schema": dict(schema)}}}}:
            return {"schema": schema}
    return {"embed": "prompt"} if answer.vector else {}


def _common_task(tasks: set[str]) -> Task:
    """Return the task that types the answers: plain text, unless every line asked for the same."""
    with contextlib.suppress(TableError):
        if len(tasks) == 1:
            return Task(**json.loads(next(iter(tasks))))
    return Task()
