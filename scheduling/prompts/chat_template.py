"""Render a chat's prompt exactly as transformers and vLLM do, without importing either."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from scheduling.prompts import thinking
from scheduling.prompts.bodies import ChatBody, Function, Message
from scheduling.prompts.errors import RequestError
from scheduling.prompts.families import Renderer, Traits
from scheduling.prompts.jinja import compile_template, takes_parts
from scheduling.prompts.prompt_bounds import arguments_of, text_of

Turn = dict[str, Any]

# Marks the end of a message that the answer continues. The space shows whether the template trims.
_END_MARK = "END_OF_THE_FINAL_MESSAGE "


@dataclass(frozen=True, slots=True)
class ChatTemplate:
    sources: Mapping[str, str]  # By name: "default", and sometimes "tool_use".
    special_tokens: Mapping[str, str]
    traits: Traits = field(default_factory=Traits)
    thinks_by_default: bool | None = None  # None leaves it to the template.

    @property
    def places_images(self) -> bool:
        """Whether the prompt that is rendered here has a placeholder for each image."""
        return self.traits.has_exact_ids and takes_parts(self.sources.get("default", ""))

    def render(self, body: ChatBody, param: str = "messages") -> str:
        """The chat's prompt or, if vLLM uses no template, its text: see `prompt_bounds`.

        Also updates the body, so that the engine renders the same prompt.
        """
        self._check_tool_choice(body)
        thinking.resolve(body, self.traits, default=self.thinks_by_default)
        if not self.traits.renderer.uses_template:
            if self.traits.renderer is not Renderer.HARMONY:
                _developer_to_system(body)
            return text_of(body)
        source = (body.tools and self.sources.get("tool_use")) or self.sources.get("default")
        if not source:
            message = "This model has no chat template: use the endpoint /v1/completions."
            raise RequestError(message, param=param, code="unsupported_endpoint")
        turns = _turns(body.messages, source)
        if body.continue_final_message:
            return self._render_continuation(source, turns, body, param)
        return self._render(source, turns, body, param)

    def _check_tool_choice(self, body: ChatBody) -> None:
        """Refuse `auto` if the model cannot choose. A forced call works on any, by its grammar."""
        if not body.tools or body.tool_choice not in (None, "auto") or self.traits.chooses_tools:
            return
        cause = "its chat template leaves the tools out of the prompt"
        if self.traits.shows_tools:
            cause = "its workers have no parser for its tool calls"
        message = (
            f"This model cannot choose whether to call a tool, since {cause}: set `tool_choice` "
            "to a function or to 'required', or remove `tools`."
        )
        raise RequestError(message, param="tools", code="unsupported_parameter")

    def _render(self, source: str, turns: list[Turn], body: ChatBody, param: str) -> str:
        try:
            template = compile_template(source)
            return template.render(self.special_tokens, messages=turns, **_variables(body))
        except Exception as error:  # A template is a program, and may fail in any way.
            message = f"The model's chat template refused these messages: {error!s:.200}"
            raise RequestError(message, param=param) from None

    def _render_continuation(
        self, source: str, turns: list[Turn], body: ChatBody, param: str
    ) -> str:
        """The prompt up to the end of the last message's text, without its end-of-turn tokens."""
        last = turns[-1]
        is_text = isinstance(last["content"], str)
        holder, key = (last, "content") if is_text else (last["content"][-1], "text")
        if (text := holder.get(key)) is None:
            message = "A message that ends with an image cannot be continued."
            raise RequestError(message, param="continue_final_message")
        holder[key] = text + _END_MARK
        prompt = self._render(source, turns, body, param)
        start, mark, rest = prompt.rpartition(_END_MARK.strip())
        if not mark or text.strip() not in prompt:
            message = "The model's chat template changes the last message, so it cannot continue."
            raise RequestError(message, param="continue_final_message")
        return start if rest.startswith(" ") else start.rstrip()


def _variables(body: ChatBody) -> dict[str, Any]:
    variables: dict[str, Any] = {
        "tools": [_tool(tool.function) for tool in body.tools] if body.tools else None,
        "documents": None,
        "add_generation_prompt": body.add_generation_prompt,
    }
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
        variables["enable_thinking"] = body.reasoning_effort != "none"
    if body.chat_template_kwargs:
        variables |= msgspec.to_builtins(body.chat_template_kwargs)
    return variables


def _turns(messages: list[Message], source: str) -> list[Turn]:
    """The template's `messages`. Like vLLM, it maps an unknown `developer` role to `system`."""
    as_parts, merged = takes_parts(source), []
    has_developer = any(message.role == "developer" for message in messages)
    if has_developer and '"developer"' not in source and "'developer'" not in source:
        if any(map(_is_instruction, messages[1:])):
            texts = (str(each.content) for each in messages if _is_instruction(each))
            merged = [{"role": "system", "content": "\n\n".join(filter(None, texts))}]
            messages = [message for message in messages if not _is_instruction(message)]
        else:
            messages[0].role = "system"
    return [*merged, *(_turn(message, as_parts=as_parts) for message in messages)]


def _turn(message: Message, *, as_parts: bool) -> Turn:
    """The fields of a message that vLLM passes to the template, in vLLM's order."""
    turn: Turn = {"role": message.role, "content": message.content}
    if isinstance(parts := message.content, list):
        shown = [{"type": "text", "text": p.text} if p.text else {"type": "image"} for p in parts]
        # A template that takes only text gets its placeholders from vLLM.
        turn["content"] = shown if as_parts else message.text
    elif message.role == "tool":
        if message.tool_call_id is not None:
            turn["tool_call_id"] = message.tool_call_id
    elif as_parts:
        turn["content"] = [{"type": "text", "text": message.content}]
    if message.role == "assistant" and message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "function": {"arguments": arguments_of(call), "name": call.function.name},
                "type": call.type,
            }
            for call in message.tool_calls
        ]
    if message.name is not None:
        turn["name"] = message.name
    if message.role == "developer":
        turn["tools"] = None
    return turn


def _tool(function: Function) -> dict[str, Any]:
    fields = msgspec.structs.asdict(function)
    if function.strict is None:
        del fields["strict"]
    return {"type": "function", "function": fields}


def _is_instruction(message: Message) -> bool:
    return message.role in ("system", "developer")


def _developer_to_system(body: ChatBody) -> None:
    """Make developer messages leading system ones: Mistral lacks the role, DeepSeek's differs."""
    if any(message.role == "developer" for message in body.messages):
        body.messages.sort(key=lambda message: not _is_instruction(message))
        for message in filter(_is_instruction, body.messages):
            message.role = "system"
