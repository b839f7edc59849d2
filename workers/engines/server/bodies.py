"""Turns a leased request into the server's, and the server's answer into one like any worker's."""

import time
import uuid
from typing import Any

import msgspec

from workers.engines import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, SCORE, Answer
from workers.engines.server.client import ServerError
from workers.messages import LeasedRequest, Usage

# Validation writes these for our own engine and for settlement.
_INTERNAL_FIELDS = ("answer_shape", "function_call", "functions", "given_schema", "tool_schemas")
_MAX_COUNT = 2**31 - 1
_CUT_SHORT = ("abort", "error")  # Finish reasons, under a 200, of a server that stops or pauses.
# For each endpoint: the field with its results, the prefix of its id, and its `object`.
_SHAPES: dict[str, tuple[str, str | None, str | None]] = {
    CHAT: ("choices", "chatcmpl", "chat.completion"),
    COMPLETIONS: ("choices", "cmpl", "text_completion"),
    EMBEDDINGS: ("data", None, "list"),
    RERANK: ("results", "score", None),
    SCORE: ("data", "score", "list"),
}
# The least work for each endpoint, which shows whether the server can answer at all.
PROBES: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    EMBEDDINGS: {"input": "Hi"},
    RERANK: {"query": "Hi", "documents": ["Hi"]},
    SCORE: {"queries": ["Hi"], "documents": ["Hi"]},
}


def as_forwarded(request: LeasedRequest) -> dict[str, Any]:
    fields = msgspec.json.decode(request.body)
    return {name: value for name, value in fields.items() if name not in _INTERNAL_FIELDS}


def count_sequences(body: dict[str, Any]) -> int:
    """How many requests the server's metrics will count for this one."""
    given = body.get("prompt") or body.get("input") or body.get("documents")
    prompts = len(given) if isinstance(given, list) and not isinstance(given[0], int) else 1
    return prompts * int(body.get("n", 1))


def as_answer(data: bytes, endpoint: str, model: str, counted_input: int) -> Answer:
    """The answer under our own id and model name. Raises ServerError if it is not one."""
    key, prefix, kind = _SHAPES[endpoint]
    try:
        given = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        results = msgspec.json.decode(given[key], type=list[msgspec.Raw])  # Vectors stay unparsed.
        stated = msgspec.json.decode(given.get("usage", b"null")) or {}
        usage = _usage(stated, counted_input, has_output=key == "choices")
        choices = [_choice(each, endpoint) for each in results] if key == "choices" else None
    except (msgspec.DecodeError, RecursionError, KeyError, AttributeError, TypeError, ValueError):
        results = []
    if not results:
        raise ServerError("its response is not an answer")
    if any(choice["finish_reason"] in _CUT_SHORT for choice in choices or ()):
        raise ServerError("it cut its answer short")
    body: dict[str, Any] = {
        "id": prefix and f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()) if prefix and kind else None,
        "model": model,
        key: choices or results,
        "usage": _usage_fields(usage, has_output=key == "choices"),
    }
    for name in ("system_fingerprint", "prompt_logprobs"):
        body[name] = given[name] if bytes(given.get(name, b"null")) != b"null" else None
    return {name: value for name, value in body.items() if value is not None}, usage


def _choice(data: msgspec.Raw, endpoint: str) -> dict[str, Any]:
    given = {name: each for name, each in msgspec.json.decode(data).items() if each is not None}
    choice = {"logprobs": None, "finish_reason": "stop"} | given
    if endpoint == CHAT:
        message = choice["message"] = {"content": None} | given["message"]
        if reasoning := message.pop("reasoning_content", None):  # As other servers name it.
            message["reasoning"] = reasoning
    return choice


def _usage(stated: dict[str, Any], counted_input: int, *, has_output: bool) -> Usage:
    """The stated usage. If there is none, the input is as validation counted it, and no output."""
    read = _count(stated, "prompt_tokens") or counted_input
    written = _count(stated, "completion_tokens") if has_output else 0
    cached = _count(stated.get("prompt_tokens_details") or {}, "cached_tokens")
    reasoning = _count(stated.get("completion_tokens_details") or {}, "reasoning_tokens")
    return Usage(read, written, min(cached, read), min(reasoning, written))


def _count(fields: dict[str, Any], name: str) -> int:
    value = fields.get(name)
    return int(min(max(value, 0), _MAX_COUNT)) if isinstance(value, int | float) else 0


def _usage_fields(usage: Usage, *, has_output: bool) -> dict[str, Any]:
    fields = {
        "prompt_tokens": usage.input_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
    if not has_output:
        return fields
    return fields | {
        "completion_tokens": usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
