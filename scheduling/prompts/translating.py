"""Translate other clients' spellings of body fields to those in the allow-list."""

from typing import Any

from scheduling.prompts.errors import RequestError

Fields = dict[str, Any]

_GUIDED = ("guided_choice", "guided_grammar", "guided_json", "guided_regex")
_TRANSLATED = frozenset(
    {"best_of", "extra_body", "function_call", "functions", "modalities"}
    | {"structured_outputs", *_GUIDED}
)


def translate(fields: Fields) -> Fields:
    """The fields with `extra_body`, `guided_*` and other aliases resolved, not yet checked."""
    if _TRANSLATED.isdisjoint(fields):
        return fields
    fields = _with_extra_body(fields)
    if fields.pop("modalities", None) not in (None, [], ["text"]):
        message = "Only text can be written: `modalities` must be ['text']."
        raise RequestError(message, param="modalities", code="unsupported_parameter")
    if fields.pop("best_of", None) not in (None, 1, fields.get("n")):
        message = "`best_of` is not supported: ask for `n` choices, and pick among them."
        raise RequestError(message, param="best_of", code="unsupported_parameter")
    if not fields.get("functions"):
        fields.pop("functions", None)
        if fields.pop("function_call", None) not in (None, "none", "auto"):
            raise RequestError("`function_call` needs `functions`.", param="function_call")
    if isinstance(wanted := fields.get("structured_outputs"), dict):
        fields["structured_outputs"] = {k: v for k, v in wanted.items() if v is not None}
    for name in _GUIDED:
        if (value := fields.pop(name, None)) is None:
            continue
        if fields.get("structured_outputs") is not None:
            raise RequestError(f"`{name}` cannot be used beside another constraint.", param=name)
        fields["structured_outputs"] = {name.removeprefix("guided_"): value}
    return fields


def as_sent(error: RequestError, fields: Fields) -> RequestError:
    """The error of a translated body, naming the parameter as the customer wrote it."""
    kind = (error.param or "").partition("structured_outputs.")[2]
    if kind and f"guided_{kind}" in _with_extra_body(fields):
        message = str(error).replace(f"structured_outputs.{kind}", f"guided_{kind}")
        return RequestError(message, param=f"guided_{kind}", code=error.code)
    return error


def _with_extra_body(fields: Fields) -> Fields:
    """The fields with `extra_body` merged in. As in OpenAI's SDK, it overrides the others."""
    merged = dict(fields)
    extra = merged.pop("extra_body", None)
    if not isinstance(extra, dict | None):
        raise RequestError("The parameter `extra_body` must be an object.", param="extra_body")
    return merged | (extra or {})
