"""Answers /v1/responses through chat completions.

Validation has already rewritten the request as a chat body and counted its tokens. So the engine
keeps no conversation and runs no tools, and only the answer needs converting.
"""

import time
import uuid
from typing import Any

import msgspec
from msgspec.structs import replace

from workers.engines import CHAT, Answer, Engine, RejectedError
from workers.messages import Lease, LeasedRequest, Usage

_PARAMS = {"max_tokens": "max_output_tokens", "messages": "input", "response_format": "text.format"}


async def answer_by_chat(engine: Engine, lease: Lease, request: LeasedRequest) -> Answer:
    chat = msgspec.json.decode(request.body)
    echoed = {
        "instructions": chat["messages"][0]["content"] if chat.pop("instructed", False) else None,
        "metadata": chat.pop("metadata", {}),
    }
    as_chat = replace(request, body=msgspec.Raw(msgspec.json.encode(chat)))
    try:
        completion, usage = await engine.answer(replace(lease, endpoint=CHAT), as_chat)
    except RejectedError as error:
        error.param = _PARAMS.get(error.param or "", error.param)
        raise
    return _response(completion, usage) | echoed | _settings(chat), usage


def _response(completion: dict[str, Any], usage: Usage) -> dict[str, Any]:
    (choice,) = completion["choices"]
    is_truncated = choice["finish_reason"] == "length"
    status = "incomplete" if is_truncated else "completed"
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": completion["created"],
        "completed_at": None if is_truncated else int(time.time()),
        "model": completion["model"],
        "system_fingerprint": completion.get("system_fingerprint"),
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
        "output": _output(choice, status),
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
    }


def _output(choice: dict[str, Any], status: str) -> list[dict[str, Any]]:
    message, items = choice["message"], list[dict[str, Any]]()
    calls = message.get("tool_calls") or []
    if reasoning := message.get("reasoning"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": content})
    if message["content"] or not calls:
        part = {
            "type": "output_text",
            "text": message["content"] or "",
            "annotations": [],
            "logprobs": (choice["logprobs"] or {}).get("content") or [],
        }
        start = {"type": "message", "id": _new_id("msg"), "status": status}
        items.append(start | {"role": "assistant", "content": [part]})
    for call in calls:
        start = {"type": "function_call", "id": _new_id("fc"), "status": status}
        items.append(start | {"call_id": call["id"]} | call["function"])
    return items


def _settings(chat: dict[str, Any]) -> dict[str, Any]:
    """The request parameters that a response echoes, in the Responses format."""
    choice = chat.get("tool_choice", "auto")
    text_format = _flatten(chat.get("response_format", {"type": "text"}))
    if "given_schema" in chat:
        text_format["schema"] = chat["given_schema"]
    return {
        "max_output_tokens": chat["max_tokens"],
        "temperature": chat.get("temperature"),
        "top_p": chat.get("top_p"),
        "reasoning": {"effort": chat.get("reasoning_effort")},
        "text": {"format": text_format},
        "tools": [_flatten(tool) for tool in chat.get("tools", [])],
        "tool_choice": choice if isinstance(choice, str) else _flatten(choice),
        "parallel_tool_calls": chat.get("parallel_tool_calls", True),
        "truncation": "disabled",
        "store": False,
    }


def _flatten(typed: dict[str, Any]) -> dict[str, Any]:
    """Moves up the fields that the chat format nests under the name of the object's type."""
    return {"type": typed["type"], **typed.get(typed["type"], {})}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
