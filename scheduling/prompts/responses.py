"""Check a /v1/responses body, and convert it to the chat request that the engine will run."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from scheduling.prompts import constraints
from scheduling.prompts.bodies import (
    AllowedTools,
    ChatBody,
    ContentPart,
    Effort,
    Function,
    FunctionCall,
    JsonSchema,
    Message,
    Positive,
    ResponseFormat,
    Sampling,
    TemplateOptions,
    ThinkingSwitch,
    Tool,
    ToolCall,
    ToolChoice,
    TopCount,
)
from scheduling.prompts.errors import RequestError
from scheduling.prompts.parameters import check_body, content_of, required, text_of
from scheduling.prompts.tools import normalise_tools

_STATEFUL = ("background", "context_management", "conversation", "previous_response_id", "prompt")
_TEXT_PARTS = ("input_text", "output_text")


class Item(Struct):
    """An input item, with the fields of every supported type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class FlatTool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FlatChoice(FlatTool):
    mode: Literal["auto", "required"] | None = None
    tools: list[FlatTool] = []


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(Sampling, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    text: TextOptions | None = None
    tools: list[FlatTool] = []
    tool_choice: Literal["none", "auto", "required"] | FlatChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    include: list[str] = []
    top_logprobs: TopCount | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    chat_template_kwargs: TemplateOptions | None = None
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSwitch | None = None
    # These have no effect: input is never truncated, and the limit is on OpenAI's built-in tools.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int | None = None


class ResponsesChat(ChatBody, kw_only=True):
    """A chat, plus what `workers.engines.responses` needs to shape its answer."""

    instructed: bool = False  # The first message is the request's `instructions`.
    metadata: dict[str, str] | None = None


def as_chat(fields: dict[str, Any]) -> ResponsesChat:
    for param in _STATEFUL:
        if fields.get(param):
            raise _stateful(f"`{param}`", param)
    body = check_body({k: v for k, v in fields.items() if k not in _STATEFUL}, ResponsesBody)
    choice = body.tool_choice
    logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
    chat = ResponsesChat(
        **{name: getattr(body, name) for name in Sampling.__struct_fields__},
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        response_format=_response_format(body.text.format if body.text else None),
        tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)] or None,
        tool_choice=_tool_choice(choice) if isinstance(choice, FlatChoice) else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        logprobs=logprobs,
        top_logprobs=body.top_logprobs or None,
        chat_template_kwargs=body.chat_template_kwargs,
        enable_thinking=body.enable_thinking,
        thinking=body.thinking,
        instructed=bool(body.instructions),
        metadata=body.metadata,
    )
    normalise_tools(chat)
    constraints.prepare(chat, "text.format")
    return chat


def _stateful(what: str, param: str) -> RequestError:
    message = f"Nothing is kept between requests, so {what} cannot be used: send it all as `input`."
    return RequestError(message, param=param, code="unsupported_parameter")


def _messages(body: ResponsesBody) -> list[Message]:
    messages = [Message("system", body.instructions)] if body.instructions else []
    if isinstance(body.input, str):
        return [*messages, Message("user", body.input)]
    for index, item in enumerate(body.input):
        _add_item(messages, item, f"input[{index}]")
    if not messages:
        raise RequestError("The input has no message.", param="input")
    return messages


def _add_item(messages: list[Message], item: Item, param: str) -> None:
    match item.type:
        case "message":
            content = content_of(item.content, f"{param}.content", _TEXT_PARTS)
            messages.append(Message(required(item.role, f"{param}.role"), content))
        case "function_call":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", ""))
            messages[-1].tool_calls = [*(messages[-1].tool_calls or []), _call(item, param)]
        case "function_call_output":
            text = text_of(item.output, f"{param}.output", _TEXT_PARTS)
            call_id = required(item.call_id, f"{param}.call_id")
            messages.append(Message("tool", text, tool_call_id=call_id))
        case "reasoning":
            pass  # An earlier turn's reasoning, which chat templates leave out too.
        case "item_reference":
            raise _stateful("an `item_reference`", param)
        case _:
            message = f"Only messages and function calls can be sent, not {item.type!r:.40}."
            raise RequestError(message, param=f"{param}.type", code="unsupported_content")


def _call(item: Item, param: str) -> ToolCall:
    name = required(item.name, f"{param}.name")
    function = FunctionCall(name, required(item.arguments, f"{param}.arguments"))
    return ToolCall(id=required(item.call_id, f"{param}.call_id"), function=function)


def _tool(tool: FlatTool, param: str) -> Tool:
    if tool.type != "function":
        message = f"Only tools of the type 'function' can be used, not {tool.type!r:.40}."
        raise RequestError(message, param=f"{param}.type", code="unsupported_parameter")
    name = required(tool.name, f"{param}.name")
    return Tool(function=Function(name, tool.description, tool.parameters, tool.strict))


def _tool_choice(choice: FlatChoice) -> ToolChoice:
    if choice.type != "allowed_tools":
        return ToolChoice(function=_tool(choice, "tool_choice").function)
    tools = [_tool(tool, f"tool_choice.tools[{n}]") for n, tool in enumerate(choice.tools)]
    allowed = AllowedTools(required(choice.mode, "tool_choice.mode"), tools)
    return ToolChoice(type="allowed_tools", allowed_tools=allowed)


def _response_format(wanted: TextFormat | None) -> ResponseFormat | None:
    if wanted is None:
        return None
    if wanted.type != "json_schema":
        return ResponseFormat(wanted.type)
    name = required(wanted.name, "text.format.name")
    schema = required(wanted.schema, "text.format.schema")
    return ResponseFormat(wanted.type, JsonSchema(name, schema, wanted.description, wanted.strict))
