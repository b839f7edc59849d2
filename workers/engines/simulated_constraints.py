"""The simulated engine's answers to requests with structured output or a forced tool call."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from workers.engines import RejectedError
from workers.engines.examples import ExampleGenerator, TooLargeError

_ANY_OBJECT = {"type": "object", "properties": {"answer": {"type": "string"}}}


class OutputConstraints(msgspec.Struct, kw_only=True):
    response_format: dict[str, Any] | None = None
    given_schema: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None

    @property
    def forces_call(self) -> bool:
        return bool(self.tools) and self.tool_choice not in (None, "none", "auto")

    @property
    def is_constrained(self) -> bool:
        wants_json = self.response_format and self.response_format.get("type") != "text"
        has_text_constraint = self.structured_outputs and "grammar" not in self.structured_outputs
        return bool(wants_json or has_text_constraint or self.forces_call)

    def fill(self, seed: bytes, words: Sequence[str]) -> tuple[str, str | None]:
        """Returns conforming text and None, or a call's arguments and the function's name."""
        try:
            return self._fill(ExampleGenerator(seed, words))
        except TooLargeError:
            raise RejectedError("No answer of a reasonable size fits the schema.") from None
        except (LookupError, TypeError, ValueError, AttributeError, re.error):
            # Validation does not check the schema of a tool that is not strict.
            raise RejectedError("The schema is not valid.") from None

    def _fill(self, examples: ExampleGenerator) -> tuple[str, str | None]:
        if self.forces_call:
            functions = [tool["function"] for tool in self.tools or ()]
            if isinstance(self.tool_choice, dict):
                name = self.tool_choice["function"]["name"]
                functions = [function for function in functions if function["name"] == name]
            function = examples.choice(functions)
            schema = {"type": "object", **(function.get("parameters") or {})}
            return _as_json(examples.value(schema)), function["name"]
        match self.structured_outputs, self.response_format:
            case {"choice": options}, _:
                return examples.choice(options), None
            case {"regex": regex}, _:
                return examples.text(regex), None
            case _, {"json_schema": {"schema": schema}}:
                return _as_json(examples.value(self.given_schema or schema)), None
        return _as_json(examples.value(_ANY_OBJECT)), None


def _as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
