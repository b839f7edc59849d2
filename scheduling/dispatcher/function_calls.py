"""Answers in OpenAI's older `function_call` shape, for requests that sent `functions`.

Engines support only tools. Answers are reshaped at settlement, so any worker can run them.
"""

from typing import Any

import msgspec

# SQL: whether a request's row asks for this shape. See `prompts.bodies.FunctionsChat`.
REQUESTED = """starts_with(request.body, '{"answer_shape":"function_call"')"""


def reshape(answer: str) -> str:
    try:
        completion = msgspec.json.decode(answer)
        for choice in completion["choices"]:
            _reshape_choice(choice)
        return msgspec.json.encode(completion).decode()
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError, RecursionError):
        return answer  # An untrusted host may send anything.


def _reshape_choice(choice: dict[str, Any]) -> None:
    if calls := choice["message"].pop("tool_calls", None):
        choice["message"]["function_call"] = calls[0]["function"]
        choice["message"]["content"] = choice["message"].get("content") or None
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
