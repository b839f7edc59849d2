"""A model's chat template, rendered as transformers and vLLM render it, without either."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from scheduling.intake.bodies import ChatBody, Function, Message
from scheduling.intake.faults import Rejection


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        environment = _environment()
        environment.globals.update(special_tokens)
        self._templates = {name: _compile(environment, source) for name, source in sources.items()}
        self._knows_developer = any("developer" in source for source in sources.values())

    def render(self, body: ChatBody, param: str = "messages") -> str:
        """Also turns `developer` messages into `system` ones, if the template has no such role."""
        template = (body.tools and self._templates.get("tool_use")) or self._templates.get(
            "default"
        )
        if not template:
            message = "This model has no chat template: use the endpoint /v1/completions."
            raise Rejection(message, param=param, code="unsupported_endpoint")
        for turn in body.messages:
            if turn.role == "developer" and not self._knows_developer:
                turn.role = "system"
        try:
            return template.render(_variables(body))
        except Exception as error:  # A template is a program, and may fail in any way.
            message = f"The model's chat template refused these messages: {error!s:.200}"
            raise Rejection(message, param=param) from None


def _variables(body: ChatBody) -> dict[str, Any]:
    variables: dict[str, Any] = {
        "messages": [_message(message) for message in body.messages],
        "tools": [_tool(tool.function) for tool in body.tools] if body.tools else None,
        "documents": None,
        "add_generation_prompt": True,
    }
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
        variables["enable_thinking"] = body.reasoning_effort != "none"
    if body.chat_template_kwargs:
        variables |= msgspec.to_builtins(body.chat_template_kwargs)
    return variables


def _message(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(message)
    for call in fields.get("tool_calls", ()):
        try:
            arguments = json.loads(call["function"]["arguments"])
        except ValueError:
            arguments = None
        call["function"]["arguments"] = arguments if isinstance(arguments, dict) else {}
    return fields


def _tool(function: Function) -> dict[str, Any]:
    fields = msgspec.structs.asdict(function)
    if function.strict is None:
        del fields["strict"]
    return {"type": "function", "function": fields}


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML.

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)
    return environment


def _compile(environment: jinja2.Environment, source: str) -> jinja2.Template:
    # `generation` blocks mark tokens for training, and render as their content.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, slowly from a ChainMap.
    return template
