"""Bodies and schemas that these tests share."""

import datetime
import decimal
import enum
import ipaddress
import json
from typing import Annotated, Literal

from pydantic import UUID4, BaseModel, Field, HttpUrl, StringConstraints

from scheduling.intake.token_counter import TokenCounter
from tests.factories import CHAT
from workers.engines import COMPLETIONS, EMBEDDINGS, RESPONSES

LEAST = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    EMBEDDINGS: {"input": "Hi"},
}
WEIGH = {
    "name": "weigh",
    "parameters": {"type": "object", "properties": {"kg": {"type": "integer"}}, "required": ["kg"]},
}
TOOLS = [{"type": "function", "function": each} for each in (WEIGH, {"name": "ship"})]


def measure(model, endpoint=CHAT, **fields):
    body = json.loads(json.dumps(LEAST[endpoint] | fields))
    (result,) = TokenCounter(model.current_revision, endpoint).measure([body])
    return result


def stored(model, endpoint=CHAT, **fields):
    result = measure(model, endpoint, **fields)
    assert not isinstance(result, Exception), result
    return json.loads(result.body)


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Letter(BaseModel):
    kind: Literal["letter"]
    pages: int = Field(gt=0, le=9)


class Box(BaseModel):
    kind: Literal["box"]
    inside: list["Box"] = Field(max_length=2)


class Enforced(BaseModel):
    """The engine enforces all of this."""

    id: UUID4
    note: str = Field(min_length=2, max_length=6, description="For the courier.")
    code: str = Field(pattern=r"^[A-Z]{2}-\d+$", max_length=6)
    mention: str = Field(pattern="@")
    size: Size = Size.SMALL
    share: float = Field(ge=0, lt=1)
    place: tuple[int, bool]
    nickname: Annotated[str, StringConstraints(max_length=3)] | None
    item: Letter | Box = Field(discriminator="kind")
    stock: dict[Size, bool]
    labels: dict[Annotated[str, StringConstraints(pattern="^x", max_length=4)], bool]


class Loose(BaseModel):
    """The engine runs this, but enforces only a part."""

    link: HttpUrl
    tags: set[int] = Field(min_length=3)
    sizes: frozenset[Size] = Field(min_length=2)
    grams: int = Field(multiple_of=50, gt=10)
    hours: float = Field(multiple_of=0.25, gt=0, lt=1)
    price: decimal.Decimal
    day: datetime.date
    at: datetime.datetime
    wait: datetime.timedelta
    host: ipaddress.IPv4Address
    network: ipaddress.IPv4Network
    data: bytes
    story: str = Field(min_length=30, max_length=5000)
    anything: dict


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": {"type": "boolean"}}}
# As people and other generators write them. Each has a value that fits it.
PLAIN_SCHEMAS = {
    "allOf": (
        {"allOf": [PAIR, {"properties": {"a": {"minimum": 7}}, "required": ["a"]}]},
        {"a": 7},
    ),
    "beside anyOf": (PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": True}),
    "beside $ref": ({"$ref": "#/definitions/n", "maximum": -3, "definitions": {"n": INTEGER}}, -3),
    "odd $ref": (
        {"items": {"$ref": "#/$defs/a~1b/anyOf/0"}, "$defs": {"a/b": {"anyOf": [INTEGER]}}},
        [1],
    ),
    "recursion": ({"properties": {"next": {"allOf": [{"$ref": "#"}]}}}, {"next": {"next": {}}}),
    "undescribed": ({"type": "object", "required": ["a"]}, {"a": 1, "b": 2}),
    "fractions": ({"type": "integer", "minimum": 1.5, "exclusiveMaximum": 1e30}, 2),
    "no type": ({"maxLength": 2}, '\n"'),
    "no items": ({"type": "array", "minItems": 2}, [1, "a"]),
    "no properties": ({"type": "object", "minProperties": 1}, {"a": 1}),
    "enum and type": ({"type": "string", "enum": ["a", 1]}, "a"),
    "nullable": ({"type": ["string", "null"], "pattern": "^a", "maxLength": 3}, None),
    "names": (PAIR | {"propertyNames": {"maxLength": 1}}, {"a": 1}),
}
