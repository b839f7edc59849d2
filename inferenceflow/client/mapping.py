"""`inferenceflow.map`: what `inferenceflow run` does for a file, for a table in memory."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar, cast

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
from inferenceflow.tables.frames import frame_of
from inferenceflow.tables.task import Task

_Table = TypeVar("_Table")


def map(
    table: _Table,
    prompt: str | None = None,
    *,
    system: str | None = None,
    schema: type | dict[str, Any] | None = None,
    choices: Sequence[str] | None = None,
    embed: str | None = None,
    new_columns: str | Sequence[str] | Mapping[str, str] = (),
    model: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    extra_body: Mapping[str, Any] | None = None,
    window: str = "1h",
    strict: bool = False,
    max_cost_usd: float | str | Decimal | None = None,
    client: openai.OpenAI | None = None,
) -> _Table:
    """Ask one question of every row, and return a new table of the same kind with the answers.

    It waits for the batch. After an interruption, the same call reattaches to it. A row that
    fails has its reason in the column `error`; anything else raises `inferenceflow.ClientError`.

    Args:
        table: A pandas or polars DataFrame, an Arrow Table, a Hugging Face Dataset or a list
            of dicts.
        prompt: Such as "Classify: {text}", where `text` is a column.
        system: A system prompt for every row.
        schema: A Pydantic model or a JSON Schema. Each of its fields becomes a typed column.
        choices: The answer is one of these.
        embed: A column whose vectors are wanted, in place of a prompt.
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
            new_columns=[new_columns] if isinstance(new_columns, str) else new_columns,
            parameters={name: value for name, value in sampling.items() if value is not None}
            | dict(extra_body or {}),
        )
        limit = None if max_cost_usd is None else _decimal_text(max_cost_usd)
        terms = {"window": window, "strict": strict, "max_cost_usd": limit}
        return cast(_Table, _map(table, task, model, client, terms))
    except (TableError, StackError) as error:
        raise ClientError(str(error)) from None


def _map(
    data: Any, task: Task, model: str | None, client: openai.OpenAI | None, terms: dict[str, Any]
) -> Any:
    frame = frame_of(data)
    if not len(data):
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


def _json_schema(schema: Any) -> dict[str, Any] | None:
    if schema is None or isinstance(schema, dict):
        return schema
    if not hasattr(schema, "model_json_schema"):
        raise TableError("The schema must be a Pydantic model, or a JSON Schema as a dict.")
    return dict(schema.model_json_schema())


def _decimal_text(amount: float | str | Decimal) -> str:
    return amount if isinstance(amount, str) else f"{amount:.6f}"
