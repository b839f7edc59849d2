"""An upper bound on the tokens of a prompt that only vLLM can render.

The bound is the tokens of the request's own text, plus a margin for what vLLM writes around it. It
decides the hold and whether the request fits the context. Billing uses the engine's count.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from scheduling.prompts.bodies import Body, ChatBody, EmbeddingBody, ToolCall
from scheduling.prompts.families import Renderer


@dataclass(frozen=True, slots=True, kw_only=True)
class _Margins:
    """The most tokens that a renderer adds for each part of a chat."""

    chat: int
    message: int
    tools: int = 0  # Once, for the instructions on how to call them.
    tool: int = 24
    call: int = 24
    argument: int = 0
    thinking: int = 0


_MISTRAL = _Margins(chat=8, message=24, tools=8)
_MARGINS = {
    Renderer.HARMONY: _Margins(chat=96, message=24, tools=64),
    Renderer.TEKKEN: _MISTRAL,
    Renderer.MISTRAL: _MISTRAL,
    # In bytes, since these texts are tokenized by whichever vocabulary the model has.
    Renderer.DEEPSEEK: _Margins(
        chat=48, message=80, tools=1400, tool=64, call=160, argument=80, thinking=640
    ),
    # The template is rendered here, but the repository's code may format the tools differently.
    Renderer.OWN_CODE: _Margins(chat=8, message=0, tools=64, call=0),
}
_NON_CHAT_MARGIN = 2  # A first and a last control token.
# One token to a tokenizer.json, but plain text to Harmony and to Mistral's library.
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>|\[/?[A-Z_]+\]|</?s>")


def text_of(body: ChatBody) -> str:
    """All the text of the request that reaches the prompt."""
    texts = []
    for message in body.messages:
        texts += [message.text, message.name, message.tool_call_id]
        for call in message.tool_calls or ():
            # The name recurs with the call's result, and the arguments may be re-serialised.
            name, arguments = call.function.name, _as_json(arguments_of(call))
            texts += [call.id, name, name, call.function.arguments, arguments]
    # Twice, since Harmony writes a schema as TypeScript, which can be the longer form.
    texts += 2 * [_as_json(msgspec.to_builtins(tool)) for tool in body.tools or ()]
    return "\n".join(filter(None, texts)) + "\n"


def margin(body: Body | EmbeddingBody, renderer: Renderer) -> int:
    """The tokens to add to those that were counted for each of the body's prompts."""
    if (margins := _MARGINS.get(renderer)) is None:
        return 0
    if not isinstance(body, ChatBody):
        return _NON_CHAT_MARGIN
    calls = [call for message in body.messages for call in message.tool_calls or ()]
    may_think = not body.chat_template_kwargs or body.chat_template_kwargs.thinking
    return (
        margins.chat
        + margins.message * len(body.messages)
        + (margins.tools + margins.tool * len(body.tools) if body.tools else 0)
        + sum(margins.call + margins.argument * len(arguments_of(call)) for call in calls)
        + (margins.thinking if may_think else 0)
        + sum(map(len, _CONTROL_TOKEN.findall(text_of(body))))
    )


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """A tool call's arguments as vLLM reads them: empty unless they are a JSON object."""
    try:
        arguments = json.loads(call.function.arguments)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _as_json(value: Any) -> str:
    """The value as JSON, with lone surrogates escaped, since no tokenizer accepts them."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
