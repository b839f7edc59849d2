"""Check one request's parameters. Each failure is a RequestError that names the parameter."""

import functools
import re
from collections.abc import Container
from typing import Any, TypeVar

import msgspec
from django.conf import settings

from scheduling.prompts import bodies, constraints, tools
from scheduling.prompts.bodies import Body, ChatBody, CompletionBody, ContentPart, Message
from scheduling.prompts.errors import RequestError, missing_parameter
from scheduling.prompts.nesting import is_deeper

AnyBody = TypeVar("AnyBody", bound=msgspec.Struct)
Value = TypeVar("Value")

_SCHEMA_PARAMS = frozenset(
    {"functions", "response_format", "structured_outputs", "text", "tool_choice", "tools"}
)


def check_body(fields: dict[str, Any], body_type: type[AnyBody]) -> AnyBody:
    """Convert raw fields to `body_type`, then check and normalise them."""
    ignored = _ignored_by(body_type)
    given = {k: v for k, v in fields.items() if v is not None and k not in ignored}
    _check_json(fields, given)
    if internal := bodies.INTERNAL_FIELDS.intersection(given):
        raise _unsupported(min(internal))
    try:
        body = msgspec.convert(given, body_type, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _explain(str(error)) from None
    for param in _SCHEMA_PARAMS.intersection(given):
        constraints.check_size(given[param], param)
    if isinstance(body, ChatBody):
        _normalise_chat(body, given)
    if isinstance(body, Body):
        _check_sampling(body)
        constraints.prepare(body)
    return body


def _check_json(fields: dict[str, Any], kept: dict[str, Any]) -> None:
    levels = settings.MAX_JSON_DEPTH - 1  # The line itself is the first level.
    try:
        encoded = msgspec.json.encode(kept)
    except RecursionError:
        raise _too_deep(fields) from None
    except UnicodeError:
        message = "A string holds half of a surrogate pair, as when an emoji is cut in two."
        raise RequestError(message, code="invalid_unicode") from None
    # Counting brackets is far quicker than a walk, and rules out most bodies.
    may_be_deep = len(kept) < len(fields) or encoded.count(b"{") + encoded.count(b"[") > levels
    if may_be_deep and is_deeper(fields, levels):
        raise _too_deep(fields)


@functools.cache
def _ignored_by(body_type: type[msgspec.Struct]) -> frozenset[str]:
    return bodies.IGNORED_FIELDS.difference(body_type.__struct_fields__)


def _too_deep(fields: dict[str, Any]) -> RequestError:
    limit = settings.MAX_JSON_DEPTH
    param = next((name[:80] for name, v in fields.items() if is_deeper(v, limit - 2)), None)
    return RequestError(f"The line is nested more than {limit} levels deep.", param=param)


def _explain(message: str) -> RequestError:
    """Turn msgspec's validation message into an error that names the parameter."""
    cause, _, path = message.replace("at `key` in ", "at ").partition(" - at `$.")
    path = path.removesuffix("`")
    about_field = r"Object (contains unknown|missing required) field `(.*)`"
    if field := re.fullmatch(about_field, cause, re.S):
        param = f"{path}.{field[2][:80]}".lstrip(".")
        return missing_parameter(param) if field[1] == "missing required" else _unsupported(param)
    path = path.removesuffix("[...]")  # A value of `logit_bias`.
    return RequestError(f"The parameter `{path}` is not valid. {cause[:200]}.", param=path or None)


def _unsupported(param: str) -> RequestError:
    message = f"The parameter `{param}` is not supported: remove it."
    return RequestError(message, param=param, code="unsupported_parameter")


def required(value: Value | None, param: str) -> Value:
    if value is None:
        raise missing_parameter(param)
    return value


def _check_sampling(body: Body) -> None:
    if body.n > 1 and body.temperature == 0:
        message = "At `temperature` 0 all choices would be the same: `n` must be 1."
        raise RequestError(message, param="n")
    if isinstance(body, CompletionBody):
        if body.suffix:
            raise _unsupported("suffix")
        body.suffix = None


def _normalise_chat(body: ChatBody, given: dict[str, Any]) -> None:
    """Reduce equivalent spellings to one, so that the engine renders what was counted."""
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    body.max_completion_tokens = None
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    if body.continue_final_message:
        if body.add_generation_prompt and "add_generation_prompt" in given:
            cause = "`add_generation_prompt` cannot be true with `continue_final_message`."
            raise RequestError(cause, param="add_generation_prompt")
        body.add_generation_prompt = False
    tools.normalise_tools(body)
    for index, message in enumerate(body.messages):
        if message.function_call or message.role == "function":
            tools.convert_function_messages(body.messages)
        if message.refusal is not None or not isinstance(message.content, str):
            _as_text(message, f"messages[{index}].content")
        message.tool_calls = message.tool_calls or None


def _as_text(message: Message, param: str) -> None:
    """Flatten content without images to a string. An earlier refusal becomes part of it."""
    given = message.content or "" if message.role == "assistant" else message.content
    content = content_of(given, param, ("text",))
    if isinstance(content, str):
        content = "\n".join(filter(None, (content, message.refusal)))
    message.content, message.refusal = content, None


def content_of(
    content: str | list[ContentPart] | None, param: str, kinds: Container[str]
) -> str | list[ContentPart]:
    """The content's text or, if it has images, its parts in the form of a chat."""
    if not isinstance(content, list) or not any(map(_is_image, content)):
        return text_of(content, param, kinds)
    parts = []
    for part in content:
        if _is_image(part):
            parts.append(ContentPart("image_url", image_url=part.image_url))
        elif text := text_of([part], param, kinds):
            parts.append(ContentPart("text", text))
    return parts


def _is_image(part: ContentPart) -> bool:
    return isinstance(part.image_url, bodies.StoredImage)


def text_of(content: str | list[ContentPart] | None, param: str, kinds: Container[str]) -> str:
    """Join the content's text parts. `kinds` are the endpoint's type names for a text part."""
    if content is None:
        raise missing_parameter(param)
    if isinstance(content, str):
        return content
    for part in content:
        if part.type == "refusal":
            part.text = part.refusal or ""
        elif part.type in bodies.ATTACHMENT_PARTS:
            cause = "This model cannot see images or PDFs: send only text, or use a model that can."
            raise RequestError(cause, param=param, code="unsupported_content")
        elif part.type not in kinds or part.text is None:
            cause = f"A part of type {part.type!r:.40} cannot be sent, or lacks its `text`."
            raise RequestError(cause, param=param, code="unsupported_content")
    return "\n".join(part.text for part in content if part.text)
