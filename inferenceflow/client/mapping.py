"""`inferenceflow.map`: what `inferenceflow run` does for a file, for a table in memory."""

import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import openai

from inferenceflow.client import inputs, outcomes, report
from inferenceflow.client.errors import ClientError
from inferenceflow.client.execution import finished_batch
from inferenceflow.client.table_file import warn
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.options import StackOptions
from inferenceflow.tables.batch import TableBatch
from inferenceflow.tables.columns import NewColumns
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.folders import LocalFiles, open_folder
from inferenceflow.tables.frames import Frame, frame_of
from inferenceflow.tables.task import Task


def map(
    table: Any,
    prompt: str | None = None,
    *,
    system: str | None = None,
    schema: type | dict[str, Any] | None = None,
    choices: Sequence[str] | None = None,
    embed: str | None = None,
    images: str | Sequence[str] = (),
    new_columns: str | Sequence[str] | Mapping[str, str] = (),
    model: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    extra_body: Mapping[str, Any] | None = None,
    window: str = "1h",
    strict: bool = False,
    max_cost_usd: float | str | Decimal | None = None,
    client: openai.OpenAI | None = None,
) -> Any:
    """Ask one question of every row, and return a new table of the same kind with the answers.

    It waits for the batch. After an interruption, the same call reattaches to it. A row that
    fails has its reason in the column `error`; anything else raises `inferenceflow.ClientError`.

    Args:
        table: A pandas or polars DataFrame, an Arrow Table, a Hugging Face Dataset or a list
            of dicts. Or the path of a folder, which gives a list with a dict for each image
            or PDF in it.
        prompt: Such as "Classify: {text}", where `text` is a column.
        system: A system prompt for every row.
        schema: A Pydantic model or a JSON Schema. Each of its fields becomes a typed column.
        choices: The answer is one of these.
        embed: A column whose vectors are wanted, in place of a prompt.
        images: Columns that hold images or PDFs, or their paths. They are sent with the prompt.
        new_columns: Names for the new columns: one, several in order, or {"answer": "label"}.
        model: Needed only if the service has several.
        max_tokens: The limit of each answer.
        temperature: From 0, the least random, to 2.
        extra_body: More fields for each request's body, such as {"seed": 1}.
        window: The deadline, from "10s" to "7d". A longer one costs less.
        strict: Run only if the deadline can be promised.
        max_cost_usd: Never spend more than this.
        client: The service to use. By default it is found as `inferenceflow run` finds it.
    """
    sampling = {"max_tokens": max_tokens, "temperature": temperature}
    try:
        task = Task(
            prompt=prompt,
            system=system,
            schema=_json_schema(schema),
            choices=choices,
            embed=embed,
            images=[images] if isinstance(images, str) else images,
            new_columns=[new_columns] if isinstance(new_columns, str) else new_columns,
            parameters={name: value for name, value in sampling.items() if value is not None}
            | dict(extra_body or {}),
        )
        limit = None if max_cost_usd is None else _decimal_text(max_cost_usd)
        terms = {"window": window, "strict": strict, "max_cost_usd": limit}
        return _map(table, task, model, client, terms)
    except (TableError, StackError) as error:
        raise ClientError(str(error)) from None


def _map(
    data: Any, task: Task, model: str | None, client: openai.OpenAI | None, terms: dict[str, Any]
) -> Any:
    frame = _frame_of(data)
    if next(frame.rows(only=()), None) is None:
        return frame.with_columns(NewColumns(task, frame.columns).columns, [])
    table = TableBatch(frame, task, warn=warn)
    with inputs.working_folder() as folder:
        given = inputs.of_table(table, "map", folder)
        with (
            inputs.service(given, StackOptions(model=model, workers=None), client) as connection,
            finished_batch(connection, given, **terms) as (batch, results),
        ):
            rows = table.answered(outcomes.lines_of(results), whole_rows=False)
            answered = frame.with_columns(table.new_columns, (values for _, values in rows))
            warn(report.bill(batch))
    return answered


def _frame_of(data: Any) -> Frame:
    if not (isinstance(data, str | os.PathLike) and Path(data).is_dir()):
        frame = frame_of(data)
        frame.files = LocalFiles(Path())
        return frame
    folder = open_folder(Path(data), warn)
    frame = frame_of([dict(zip(folder.columns, row.cells, strict=True)) for row in folder.rows()])
    frame.files, frame.image_columns = folder.files, folder.image_columns
    return frame


def _json_schema(schema: Any) -> dict[str, Any] | None:
    if schema is None or isinstance(schema, dict):
        return schema
    if not hasattr(schema, "model_json_schema"):
        raise TableError("The schema must be a Pydantic model, or a JSON Schema as a dict.")
    return dict(schema.model_json_schema())


def _decimal_text(amount: float | str | Decimal) -> str:
    return amount if isinstance(amount, str) else f"{amount:.6f}"
