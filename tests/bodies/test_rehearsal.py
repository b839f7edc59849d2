"""The simulated engine's answers to requests that ask for structured output."""

import json
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from tests.bodies.samples import PLAIN_SCHEMAS, TOOLS, Enforced, Loose, json_format, stored
from tests.factories import make_model
from tests.workers.test_simulated import answer_all
from workers.engines import RESPONSES, RejectedError


@pytest.fixture
def model(db):
    return make_model(context_length=8192)


def messages(model, **fields):
    ((answer, usage),) = answer_all([stored(model, n=20, max_tokens=50, **fields)])
    assert 20 <= usage.output_tokens <= 20 * 50
    return [choice.message for choice in ChatCompletion.model_validate(answer).choices]


@pytest.mark.parametrize("shape", [Enforced, Loose])
def test_pydantic_reads_the_answers_to_its_own_schemas(model, shape):
    schema = shape.model_json_schema()
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}

    texts = [message.content for message in messages(model, response_format=json_format(schema))]
    calls = messages(model, tools=[*TOOLS, tool], tool_choice=tool)

    for text in texts + [message.tool_calls[0].function.arguments for message in calls]:
        shape.model_validate_json(text)
        jsonschema.validate(json.loads(text), schema)
    assert len(set(texts)) == 20


def test_answers_fit_plain_schemas(model):
    for schema, _ in PLAIN_SCHEMAS.values():
        for message in messages(model, guided_json=schema):
            jsonschema.validate(json.loads(message.content), schema)


def test_choices_regexes_and_json_objects(model):
    regex = r"(?:[A-F]\d{2}|[^a-z\s])+\.\w?"

    assert {each.content for each in messages(model, guided_choice=["yes", "no"])} == {"yes", "no"}
    assert all(re.fullmatch(regex, each.content) for each in messages(model, guided_regex=regex))
    for message in messages(model, response_format={"type": "json_object"}):
        assert isinstance(json.loads(message.content), dict)


def test_a_schema_without_a_small_answer_is_rejected_alone(model):
    endless = {"properties": {"next": {"$ref": "#"}}, "required": ["next"]}
    for schema in (endless, {"type": "array", "minItems": 10**9}):
        with pytest.raises(RejectedError, match="reasonable size"):
            messages(model, guided_json=schema)


def test_a_response_repeats_the_customers_own_schema(model):
    text = {"format": {"type": "json_schema", "name": "s", "schema": Loose.model_json_schema()}}

    ((answer, _),) = answer_all([stored(model, RESPONSES, text=text)], endpoint=RESPONSES)

    assert answer["text"] == text
