"""A finished answer as the server-sent events of a stream. Each text comes whole, in one delta."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

Object = dict[str, Any]

CONTENT_TYPE = "text/event-stream"


def completion_stream(completion: Object, *, include_usage: bool) -> bytes:
    """The chunks of a chat completion or a plain one."""
    is_chat = completion["object"] == "chat.completion"
    shared = {k: v for k, v in completion.items() if k not in ("choices", "usage")}
    shared |= {"object": "chat.completion.chunk"} if is_chat else {}
    choices = _chat_deltas(completion["choices"]) if is_chat else completion["choices"]
    chunks = [shared | {"choices": [choice]} for choice in choices]
    if include_usage:
        chunks = [chunk | {"usage": None} for chunk in chunks]
        chunks.append(shared | {"choices": [], "usage": completion["usage"]})
    events = (b"data: %s\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
    return b"".join(events) + b"data: [DONE]\n\n"


def _chat_deltas(choices: Iterable[Object]) -> Iterator[Object]:
    for choice in choices:
        delta = {k: v for k, v in choice["message"].items() if v not in (None, [])}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
        start = {"index": choice["index"], "logprobs": None, "finish_reason": None}
        yield start | {"delta": {"role": delta.pop("role"), "content": ""}}
        yield start | {"delta": delta, "logprobs": choice.get("logprobs")}
        yield start | {"delta": {}, "finish_reason": choice["finish_reason"]}


def opening_events(response: Object) -> list[Object]:
    """A Response's first event, given the Response without its answer."""
    return [{"type": "response.created", "response": response}]


def closing_events(running: Object, ended: Object) -> list[Object]:
    """A Response's events after the first, given the Response as it ran and as it ended."""
    events = [{"type": "response.in_progress", "response": running}]
    for index, item in enumerate(ended["output"]):
        events += [event | {"output_index": index} for event in _item_events(item)]
    status = ended["status"] if ended["status"] in ("completed", "incomplete") else "failed"
    return [*events, {"type": f"response.{status}", "response": ended}]


def response_stream(events: Iterable[Object], *, first: int = 0, after: int = -1) -> bytes:
    """Number the events from `first`, and encode those whose number is above `after`."""
    return b"".join(
        b"event: %s\ndata: %s\n\n"
        % (event["type"].encode(), msgspec.json.encode(event | {"sequence_number": number}))
        for number, event in enumerate(events, first)
        if number > after
    )


def _item_events(item: Object) -> Iterator[Object]:
    is_call, of_item = item["type"] == "function_call", {"item_id": item["id"]}
    empty: Object = {"arguments": ""} if is_call else {"content": []}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    if is_call:
        kind, arguments = "response.function_call_arguments", item["arguments"]
        yield of_item | {"type": f"{kind}.delta", "delta": arguments}
        yield of_item | {"type": f"{kind}.done", "arguments": arguments, "name": item["name"]}
    for index, part in enumerate(item.get("content", [])):
        yield from (event | of_item | {"content_index": index} for event in _part_events(part))
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Object) -> Iterator[Object]:
    is_reasoning = part["type"] == "reasoning_text"
    kind = "response.reasoning_text" if is_reasoning else "response.output_text"
    logprobs = {} if is_reasoning else {"logprobs": part["logprobs"]}
    empty = part | {"text": ""} | {name: [] for name in logprobs}
    yield {"type": "response.content_part.added", "part": empty}
    yield {"type": f"{kind}.delta", "delta": part["text"], **logprobs}
    yield {"type": f"{kind}.done", "text": part["text"], **logprobs}
    yield {"type": "response.content_part.done", "part": part}
