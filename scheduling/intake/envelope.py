"""What stands around a request's body on its line: `custom_id`, `method`, `url` and the model."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from scheduling.intake.faults import Fault
from scheduling.intake.reader import JSONL_ADVICE, TextLine

MAX_CUSTOM_ID_LENGTH = 1024


@dataclass(frozen=True, slots=True)
class Envelope:
    line: int
    custom_id: str
    model: str
    body: dict[str, Any]
    size: int


def open_envelope(line: TextLine, endpoint: str) -> Envelope:
    """Raises the line's Fault."""
    fields = _parse(line)
    custom_id = _custom_id(fields.get("custom_id"), line.number)

    def refuse(param: str, message: str, code: str = "invalid_request") -> NoReturn:
        raise Fault(code, message, line=line.number, param=param, custom_id=custom_id)

    method, url, body = fields.get("method"), fields.get("url"), fields.get("body")
    if method is not None and str(method).upper() != "POST":
        refuse("method", f"The method is {method!r:.40}, but only POST is allowed.")
    if url is not None and url != endpoint:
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
        fields = _parse_slowly(line)
    if not isinstance(fields, dict):
        kind = "a JSON array" if isinstance(fields, list) else "not a JSON object"
        raise Fault("invalid_json_line", f"The line is {kind}. {JSONL_ADVICE}", line=line.number)
    return fields


def _parse_slowly(line: TextLine) -> Any:
    """The standard parser explains faults better, and lets half a surrogate pair through, which
    the body's check then rejects under the line's own `custom_id`."""
    try:
        line.text.encode()
        return json.loads(line.text, parse_constant=_refuse_constant)
    except UnicodeEncodeError:
        cause = (
            "The line is not UTF-8. The file seems to be in a legacy encoding such as "
            "Windows-1252: save it as UTF-8."
        )
    except RecursionError:
        cause = "The line's JSON is nested too deeply."
    except json.JSONDecodeError as error:
        cause = _resemblance(line.text) or (
            f"The line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        )
    except ValueError:
        cause = "The line is not valid JSON: it has NaN, Infinity or a number that is too long."
    raise Fault("invalid_json_line", cause, line=line.number)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _resemblance(text: str) -> str | None:
    if text.startswith("[") or (text.startswith("{") and text.endswith("},")):
        return f"The line is not valid JSON, and seems to be part of a JSON array. {JSONL_ADVICE}"
    if text.startswith("{'"):
        return "The line seems to be a Python dict, not JSON: write it with json.dumps."
    if not text.startswith("{") and any(separator in text for separator in ",;\t"):
        return f"The line is not JSON; the file seems to be CSV or plain text. {JSONL_ADVICE}"
    return None


def _custom_id(value: Any, line: int) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_CUSTOM_ID_LENGTH:
        message = (
            f"The line needs a `custom_id`: a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters."
        )
        raise Fault("invalid_request", message, line=line, param="custom_id")
    return value
