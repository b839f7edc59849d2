import enum
import json
from typing import Literal

import pytest
from pydantic import BaseModel

from inferenceflow.tables.answers import Answer
from inferenceflow.tables.columns import NewColumns
from inferenceflow.tables.errors import TableError
from inferenceflow.tables.schema import type_of
from inferenceflow.tables.task import Task

SCHEMA = {"properties": {"answer": {"type": "integer"}, "error": {"type": "number"}}}


class Mood(enum.Enum):
    GOOD = "good"


class Part(BaseModel):
    name: str
    parts: list["Part"]


class Everything(BaseModel):
    count: int | None
    amount: int | float
    mood: Mood
    stars: Literal[1, 2]
    flags: list[bool]
    part: Part
    either: int | str
    free: dict[str, int]


def names(existing=(), **task):
    return [column.name for column in NewColumns(Task(**task), existing).columns]


def test_each_field_gets_a_type_from_the_schema_alone():
    assert type_of(Everything.model_json_schema()) == {
        "count": "integer",
        "amount": "number",
        "mood": "string",
        "stars": "integer",
        "flags": ["boolean"],
        "part": {"name": "string", "parts": ["json"]},
        "either": "json",
        "free": "json",
    }


@pytest.mark.parametrize(
    ("existing", "task", "expected"),
    [
        (["Answer"], {}, ["answer_2", "finish_reason_2", "error_2"]),
        (["answer"], {"schema": SCHEMA}, ["answer_2", "error", "finish_reason", "error_2"]),
        (["answer"], {"new_columns": ["guess"]}, ["guess", "finish_reason", "error"]),
        ([], {"new_columns": {"error": "answer"}}, ["answer_2", "finish_reason", "answer"]),
        ([], {"schema": {"type": "integer"}}, ["answer", "finish_reason", "error"]),
        ([], {"embed": "text"}, ["embedding", "error"]),
    ],
)
def test_no_new_column_takes_a_name_that_is_in_use(existing, task, expected):
    assert names(existing, **task) == expected


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"new_columns": ["Text"]}, "cannot be named 'Text'"),
        ({"new_columns": {"label": "a"}}, "no new column 'label'"),
        ({"new_columns": list("abcd")}, "more names than new columns"),
        ({"schema": SCHEMA, "choices": ["a", "b"]}, "not both"),
        ({"embed": "text", "prompt": "{text}"}, "takes no prompt"),
        ({"choices": "ab"}, "two or more different texts"),
        ({"choices": ["a", ""]}, "two or more different texts"),
        ({"schema": {"label": "string"}}, "not a JSON Schema"),
        ({"schema": {"$ref": "#/$defs/absent"}}, "not a valid JSON Schema"),
    ],
)
def test_a_task_that_cannot_work_is_refused(task, cause):
    with pytest.raises(TableError, match=cause):
        names(["text"], **task)


def test_a_schema_may_come_inside_openais_response_format():
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}

    assert Task(schema=wrapped).body("a") == Task(schema=SCHEMA).body("a")


def test_values_get_their_columns_types():
    values = NewColumns(Task(schema=SCHEMA), []).values(
        Answer('{"error": 1, "answer": 2.0}', "stop")
    )

    assert json.dumps(values) == '[2, 1.0, "stop", null]'


@pytest.mark.parametrize(
    ("text", "reason", "cause"),
    [
        ('{"answer": 1', "length", "was cut at the output limit"),
        ('{"answer": 1.5}', "stop", "does not fit the schema"),
        ('{"answer": true}', "stop", "does not fit the schema"),
        (f'{{"answer": {2**63}}}', "stop", "does not fit the schema"),
        ('{"error": 1e999}', "stop", "does not fit the schema"),
    ],
)
def test_an_answer_that_does_not_fit_keeps_its_text(text, reason, cause):
    values = NewColumns(Task(schema=SCHEMA), []).values(Answer(text, reason))

    assert values == [None, None, reason, f"The answer {cause}: {text}"]


def test_a_choice_that_was_cut_is_no_answer():
    columns = NewColumns(Task(choices=["positive", "negative"]), [])

    assert columns.values(Answer("negative", "stop")) == ["negative", "stop", None]
    assert columns.values(Answer("pos", "length"))[0] is None


def test_a_field_that_is_left_out_gets_its_default():
    fields = {"a": {"type": "integer", "default": 3}, "b": {"type": "integer"}}

    assert NewColumns(Task(schema={"properties": fields}), []).values(Answer("{}"))[:2] == [3, None]
