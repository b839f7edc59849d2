"""Two fixes to the grammar with which vLLM constrains a tool call's arguments.

vLLM's `disable_any_whitespace` does not apply to tool calls, so a model could pad one up to its
output limit. And the enforced schema must be the one that validation rewrote (`tool_schemas`),
while the prompt shows the customer's original.
"""

import dataclasses
import functools
import json
from typing import Any


@functools.cache
def chat_request_type() -> Any:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    class ChatRequest(ChatCompletionRequest):  # type: ignore[misc]
        tool_schemas: list[dict[str, Any] | None] | None = None

        def extract_structured_outputs(self) -> Any:
            constraint = super().extract_structured_outputs()
            return _corrected(constraint, self) if constraint and self.tools else constraint

    return ChatRequest


def _corrected(constraint: Any, request: Any) -> Any:
    from vllm.tool_parsers.utils import get_json_schema_from_tools

    schemas = request.tool_schemas or [None] * len(request.tools)
    pairs = list(zip(request.tools, schemas, strict=True))
    if constraint.structural_tag:
        tag = json.loads(constraint.structural_tag)
        _correct_tag(tag, [(t.function.parameters, new) for t, new in pairs if new is not None])
        return dataclasses.replace(constraint, structural_tag=json.dumps(tag))
    # A parser without structural tags constrains a forced call by one JSON schema.
    is_forced = request.tool_choice not in (None, "none", "auto")
    if is_forced and request.tool_schemas and constraint.json and not request.response_format:
        tools = [_with_parameters(tool, schema) for tool, schema in pairs]
        schema = get_json_schema_from_tools(request.tool_choice, tools, request.parallel_tool_calls)
        if request.tool_choice == "required" and "$defs" in constraint.json:
            # vLLM has already moved these out of the tools that keep their own schema.
            schema["$defs"] = constraint.json["$defs"] | schema.get("$defs", {})
        return dataclasses.replace(constraint, json=schema)
    return constraint


def _with_parameters(tool: Any, schema: dict[str, Any] | None) -> Any:
    if schema is None:
        return tool
    function = tool.function.model_copy(update={"parameters": dict(schema)})
    return tool.model_copy(update={"function": function})


def _correct_tag(node: Any, replacements: list[tuple[Any, Any]]) -> None:
    if isinstance(node, dict) and node.get("type") == "json_schema":
        node["max_whitespace_cnt"] = 1
        # In the XML styles a string is not JSON text, which the rewritten patterns are for.
        if node.get("style", "json") == "json":
            given = node["json_schema"]
            node["json_schema"] = next((new for old, new in replacements if old == given), given)
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _correct_tag(child, replacements)
