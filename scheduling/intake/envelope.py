"""The envelope of a batch line: the `custom_id`, `method`, `url` and model around its body."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec
from django.conf import settings

from scheduling.intake.errors import LineError
from scheduling.intake.reader import JSONL_ADVICE, Line, TextLine
from scheduling.prompts.nesting import is_deeper

MAX_ID_LENGTH = 1024


@dataclass(frozen=True, slots=True)
class Envelope:
    line: int
    custom_id: str
    model: str
    body: dict[str, Any]
    size: int


def parse_envelope(line: Line, endpoint: str) -> Envelope | LineError:
    try:
        return line if isinstance(line, LineError) else _envelope(line, endpoint)
    except LineError as error:
        return error.with_traceback(None)  # Its frames would keep the whole line in memory.


def _envelope(line: TextLine, endpoint: str) -> Envelope:
    fields = _parse(line)
    custom_id = _custom_id(fields.get("custom_id"), line.number)

    def refuse(param: str | None, message: str, code: str = "invalid_request") -> NoReturn:
        raise LineError(code, message, line=line.number, param=param, custom_id=custom_id)

    method, url, body = fields.get("method"), fields.get("url"), fields.pop("body", None)
    if is_deeper(fields, settings.MAX_JSON_DEPTH):  # The body is checked with its parameters.
        refuse(None, _too_deep(), "invalid_json_line")
    if method is not None and str(method).strip().upper() != "POST":
        refuse("method", f"The method is {method!r:.40}, but only POST is allowed.")
    if url is not None and url != endpoint and url != endpoint.removeprefix("/v1"):  # Azure's form.
        message = f"The url is {url!r:.80}, but the batch's endpoint is {endpoint}."
        refuse("url", message, "url_mismatch")
    if not isinstance(body, dict):
        refuse("body", "The line needs a `body`: a JSON object with the request's parameters.")
    model = body.pop("model", None)
    if not isinstance(model, str):
        refuse("body.model", "The body needs a `model`: the name of a served model.")
    return Envelope(line.number, custom_id, model, body, len(line.text))


def _parse(line: TextLine) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(line.text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        fields = _parse_leniently(line)
    if not isinstance(fields, dict):
        kind = "a JSON array" if isinstance(fields, list) else "not a JSON object"
        message = f"The line is {kind}. {JSONL_ADVICE}"
        raise LineError("invalid_json_line", message, line=line.number)
    return fields


def _parse_leniently(line: TextLine) -> Any:
    """Parse with `json`, which explains errors better and accepts raw control characters.

    It also accepts a lone surrogate, so that the body's check can reject the request under the
    line's own `custom_id`.
    """
    try:
        return json.loads(line.text, parse_constant=_refuse_constant, strict=False)
    except RecursionError:
        cause = _too_deep()
    except json.JSONDecodeError as error:
        cause = _guess_format(line.text, error.pos) or (
            f"The line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        )
    except ValueError:
        cause = "The line is not valid JSON: it has NaN, Infinity or a number that is too long."
    raise LineError("invalid_json_line", cause, line=line.number)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _too_deep() -> str:
    return f"The line is nested more than {settings.MAX_JSON_DEPTH} levels deep."


def _guess_format(text: str, error_at: int) -> str | None:
    """A message that names the format that an invalid line seems to be in, if any."""
    if text[:error_at].endswith("}") and text[error_at:].lstrip("\ufeff").startswith("{"):
        return "The line seems to hold several JSON objects, as joined files do: give each a line."
    if text.startswith("[") or (text.startswith("{") and text.endswith("},")):
        return f"The line is not valid JSON, and seems to be part of a JSON array. {JSONL_ADVICE}"
    if text.startswith(("#", "//", "```")):
        return f"The line seems to be a comment or a Markdown fence: remove it. {JSONL_ADVICE}"
    if text.startswith("{'"):
        return "The line seems to be a Python dict, not JSON: write it with json.dumps."
    if not text.startswith("{") and any(separator in text for separator in ",;\t"):
        return f"The line is not JSON; the file seems to be CSV or plain text. {JSONL_ADVICE}"
    return None


def _custom_id(value: Any, line: int) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH:
        message = f"The line needs a `custom_id`: a string of 1 to {MAX_ID_LENGTH} characters."
        raise LineError("invalid_request", message, line=line, param="custom_id")
    return value
