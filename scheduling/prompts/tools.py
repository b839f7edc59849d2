"""Normalise a chat's tools: the older `functions`, `allowed_tools` and `tool_choice`."""

from collections.abc import Sequence

from scheduling.prompts.bodies import (
    AllowedTools,
    ChatBody,
    Function,
    FunctionsChat,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)
from scheduling.prompts.errors import RequestError


def normalise_tools(body: ChatBody) -> None:
    """Leave `tools` and `tool_choice` either unset, or in the form that vLLM accepts."""
    param = "tool_choice"
    if isinstance(body, FunctionsChat):
        param = "function_call"
        _from_functions(body)
    choice = body.tool_choice
    if choice is not None and not isinstance(choice, str):
        body.tool_choice = None
        if choice.type == "allowed_tools" and choice.allowed_tools:
            _allow_only(body, choice.allowed_tools)
        elif choice.type == "function" and choice.function:
            _check_names([choice.function], body, param)
            body.tool_choice = ToolChoice(function=Function(choice.function.name))
        else:
            missing = f"{param}.{choice.type}"
            raise RequestError(f"`{missing}` is required.", param=missing)
    if not body.tools:
        if body.tool_choice == "required":
            message = "`tool_choice` is 'required', but there are no `tools`."
            raise RequestError(message, param=param)
        body.tools = body.tool_choice = None


def _from_functions(body: FunctionsChat) -> None:
    if body.tools or body.tool_choice not in (None, "none", "auto"):
        raise RequestError("Send either `tools` or the older `functions`.", param="functions")
    body.tools = [Tool(function=function) for function in body.functions]
    if isinstance(call := body.function_call, Function):
        body.tool_choice = ToolChoice(function=call)
    else:
        body.tool_choice = call or body.tool_choice
    body.functions, body.function_call = [], None
    body.parallel_tool_calls = False  # The older shape has room for one call.


def _allow_only(body: ChatBody, allowed: AllowedTools) -> None:
    """Keep only the allowed tools. The others are left out of the prompt too."""
    functions = [tool.function for tool in allowed.tools]
    _check_names(functions, body, "tool_choice")
    names = {function.name for function in functions}
    body.tools = [tool for tool in body.tools or () if tool.function.name in names]
    body.tool_choice = allowed.mode


def _check_names(functions: Sequence[Function], body: ChatBody, param: str) -> None:
    known = {tool.function.name for tool in body.tools or ()}
    for function in functions:
        if function.name not in known or not function.name:
            message = f"`{param}` names {function.name!r:.80}, which is not among the functions."
            raise RequestError(message, param=param)


def convert_function_messages(messages: Sequence[Message]) -> None:
    """Convert the older `function_call` and `function` messages to tool calls and results."""
    call_id = None
    for index, message in enumerate(messages):
        if message.function_call:
            call_id = f"call{index:05}"  # Mistral's templates take nine letters and digits.
            call = ToolCall(id=call_id, function=message.function_call)
            message.tool_calls, message.function_call = [*(message.tool_calls or ()), call], None
        if message.role == "function":
            message.role, message.tool_call_id = "tool", call_id or f"call{index:05}"
            message.content = message.content or ""
