"""Checks of one request's parameters. Each failure is a Rejection that names the parameter."""

import functools
import re
from collections.abc import Container, Iterator
from typing import Any, TypeVar

import msgspec
from django.conf import settings

from scheduling.intake.bodies import IGNORED_FIELDS, Body, ChatBody, ContentPart
from scheduling.intake.faults import Rejection
from scheduling.intake.nesting import is_deeper

AnyBody = TypeVar("AnyBody", bound=msgspec.Struct)
Value = TypeVar("Value")


def check_body(fields: dict[str, Any], body_type: type[AnyBody]) -> AnyBody:
    if is_deeper(fields, settings.MAX_JSON_DEPTH - 1):  # The line itself is the first level.
        raise _too_deep(fields)
    ignored = _ignored_by(body_type)
    given = {k: v for k, v in fields.items() if v is not None and k not in ignored}
    try:
        msgspec.json.encode(given)
        body = msgspec.convert(given, body_type, strict=False)
    except msgspec.ValidationError as error:
        raise _explain(str(error)) from None
    except UnicodeError:
        message = "A string holds half of a surrogate pair, as when an emoji is cut in two."
        raise Rejection(message, code="invalid_unicode") from None
    for param in ("response_format", "text", "tools", "tool_choice"):
        if param in given:
            _check_schemas(given[param], param)
    wanted = body.response_format if isinstance(body, Body) else None
    if wanted and wanted.type == "json_schema":
        required(wanted.json_schema, "response_format.json_schema")
    if isinstance(body, ChatBody):
        _normalise_chat(body)
    return body


@functools.cache
def _ignored_by(body_type: type[msgspec.Struct]) -> frozenset[str]:
    return IGNORED_FIELDS.difference(body_type.__struct_fields__)


def _too_deep(fields: dict[str, Any]) -> Rejection:
    limit = settings.MAX_JSON_DEPTH
    param = next((name[:80] for name, v in fields.items() if is_deeper(v, limit - 2)), None)
    return Rejection(f"The line is nested more than {limit} levels deep.", param=param)


def _explain(complaint: str) -> Rejection:
    cause, _, path = complaint.partition(" - at `$.")
    path = path.removesuffix("`")
    if field := re.fullmatch(
        r"Object (contains unknown|missing required) field `(.*)`", cause, re.S
    ):
        param = f"{path}.{field[2][:80]}".lstrip(".")
        if field[1] == "missing required":
            return _missing(param)
        message = f"The parameter `{param}` is not supported: remove it."
        return Rejection(message, param=param, code="unsupported_parameter")
    return Rejection(f"The parameter `{path}` is not valid. {cause[:200]}.", param=path or None)


def _missing(param: str) -> Rejection:
    message = f"The parameter `{param}` is required."
    return Rejection(message, param=param, code="missing_required_parameter")


def required(value: Value | None, param: str) -> Value:
    if value is None:
        raise _missing(param)
    return value


def _check_schemas(value: Any, param: str) -> None:
    if len(msgspec.json.encode(value)) > settings.MAX_SCHEMA_BYTES:
        message = f"`{param}` is larger than {settings.MAX_SCHEMA_BYTES:,} bytes."
        raise Rejection(message, param=param)
    for node in _objects(value):
        reference = node.get("$ref")
        if isinstance(reference, str) and not reference.startswith("#"):
            message = "A schema's `$ref` must point inside the schema, starting with #."
            raise Rejection(message, param=param)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _normalise_chat(body: ChatBody) -> None:
    """Leave one way to say each thing, so that the engine renders just what was counted."""
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    body.max_completion_tokens = None
    body.tools = body.tools or None
    body.add_generation_prompt &= not body.continue_final_message
    for index, message in enumerate(body.messages):
        content = "" if message.role == "assistant" and not message.content else message.content
        message.content = text_of(content, f"messages[{index}].content", ("text",))
        message.tool_calls = message.tool_calls or None


def text_of(content: str | list[ContentPart] | None, param: str, kinds: Container[str]) -> str:
    """`kinds` are the endpoint's names for a part that is text."""
    if content is None:
        raise _missing(param)
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in kinds or part.text is None:
            cause = f"Only text can be sent, and this content has a part of type {part.type!r:.40}."
            raise Rejection(cause, param=param, code="unsupported_content")
    return "\n".join(part.text for part in content if part.text)
