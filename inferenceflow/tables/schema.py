"""The column types that a JSON Schema implies, and the check of an answer against them."""

import math
from typing import Any, TypeAlias

from inferenceflow.tables.errors import TableError
from inferenceflow.tables.table import as_json

# A JSON type's name, a list of one item type, or an object's types by field. Beside JSON's own
# names, "vector" is an embedding, and "json" is any value, kept as its JSON text.
ColumnType: TypeAlias = "str | list[ColumnType] | dict[str, ColumnType]"
Json = dict[str, Any]

_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_MAX_DEPTH = 8  # Deeper values are kept as JSON text.


def unwrapped(schema: object) -> Json:
    """Return a schema that is given alone, or inside OpenAI's `response_format`."""
    match schema:
        case {"json_schema": {"schema": dict(inner)}} | {"schema": dict(inner)}:
            return inner
        case dict() if schema.keys() & {"type", "properties", "enum", "anyOf", "oneOf", "$ref"}:
            return schema
    example = '{"type": "object", "properties": {"label": {"type": "string"}}}'
    raise TableError(f"The schema is not a JSON Schema, such as {example}.")


def defaults_of(schema: Json) -> Json:
    """Return the value of each field that has one for when an answer leaves it out."""
    fields = (schema.get("properties") or {}).items()
    return {name: f["default"] for name, f in fields if isinstance(f, dict) and "default" in f}


def type_of(schema: Json) -> ColumnType:
    try:
        return _type_of(schema, schema, ())
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise TableError(f"The schema is not a valid JSON Schema ({error!r}).") from None


def _type_of(schema: Any, root: Json, parents: tuple[int, ...]) -> ColumnType:
    if not isinstance(schema, dict) or id(schema) in parents or len(parents) > 2 * _MAX_DEPTH:
        return "json"

    def inner(part: Any) -> ColumnType:
        return _type_of(part, root, (*parents, id(schema)))

    if "$ref" in schema:
        return inner(_referenced(schema["$ref"], root))
    if schema.get("properties"):
        return {name: inner(part) for name, part in schema["properties"].items()}
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _common([inner(option) for option in options])
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return _common([_SCALARS.get(type(each), "json") for each in values if each is not None])
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    known = {name: name for name in (*_SCALARS.values(), "null")}
    items = None if "prefixItems" in schema else schema.get("items")
    return _common([[inner(items)] if n == "array" else known.get(n, "json") for n in names])


def _referenced(pointer: str, root: Json) -> Any:
    target: Any = root
    for step in pointer.split("/")[1:]:
        target = target[step.replace("~1", "/").replace("~0", "~")]
    return target


def _common(types: list[ColumnType]) -> ColumnType:
    """Return the one type that holds all of these. Any column may hold null."""
    types = [each for each in types if each != "null"]
    if not types:
        return "null"
    if all(each == types[0] for each in types):
        return types[0]
    return "number" if all(each in ("integer", "number") for each in types) else "json"


def converted(value: Any, wanted: ColumnType) -> Any:
    """Return the value as that type holds it, or raise ValueError."""
    match value, wanted:
        case None, _:
            return None
        case _, "json":
            return as_json(value)
        case dict(), dict(fields):
            return {name: converted(value.get(name), each) for name, each in fields.items()}
        case list(), [item]:
            return [converted(each, item) for each in value]
        case str(), "string":
            return well_formed(value)
        case bool(), "boolean":
            return value
        case bool(), _:
            pass
        case int() | float(), "integer" if abs(value) < 2**63 and value == int(value):
            return int(value)
        case int() | float(), "number" if abs(value) < 1e308 and math.isfinite(value):
            return float(value)
    raise ValueError(value)


def well_formed(text: str) -> str:
    """Replace any half of a surrogate pair, which no file can hold."""
    return text.encode(errors="replace").decode()
