"""Check structured output constraints: a JSON Schema, a choice, a regex or a grammar."""

import functools
import re
from typing import Any

import msgspec
from django.conf import settings

from scheduling.prompts import patterns, schemas
from scheduling.prompts.bodies import Body, ChatBody, JsonSchema, ResponseFormat, StructuredOutputs
from scheduling.prompts.errors import RequestError, missing_parameter
from scheduling.prompts.nesting import is_deeper
from scheduling.prompts.schemas import Schema

_ANY_OBJECT = {"type": "object"}
_VLLM_SCHEMA_DEPTH = 64

# In a regex: an escape, a class, a count, or syntax that xgrammar refuses or reads differently.
_REGEX_PART = re.compile(
    r"""(?P<unsupported>\\[AZzbBNU1-9] | \(\?(?!:|<\w) | \{(?!\d+(,\d*)?\}) | [*+?}]\+)
    | \\. | \[\^?(\\.|[^\]\\])*\]""",
    re.VERBOSE | re.DOTALL,
)
# In an EBNF grammar: strings, classes, comments and counts, none of which names a rule.
_GRAMMAR_TEXT = re.compile(r'"(\\.|[^"\\])*+"?|\[(\\.|[^\]\\])*+\]?|#.*|\{[\d, -]*\}')


def prepare(body: Body, format_param: str = "response_format") -> None:
    """Check the body's constraints, and rewrite its schemas for the engine."""
    if body.structured_outputs:
        format_param = _prepare_structured(body, body.structured_outputs) or format_param
    wanted = body.response_format
    if wanted and wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise missing_parameter("response_format.json_schema")
        if (rewritten := _for_engine(wanted.json_schema.schema, format_param)) is not None:
            body.given_schema, wanted.json_schema.schema = wanted.json_schema.schema, rewritten
    if body.allowed_token_ids and (body.structured_outputs or (wanted and wanted.type != "text")):
        message = "`allowed_token_ids` cannot be used beside another constraint."
        raise RequestError(message, param="allowed_token_ids")
    if isinstance(body, ChatBody) and body.tools:
        _prepare_tools(body)


def _prepare_structured(body: Body, wanted: StructuredOutputs) -> str | None:
    """Check `structured_outputs`. Move JSON to `response_format`, returning its old parameter."""
    wanted.disable_any_whitespace = False
    given = msgspec.to_builtins(wanted)
    if len(given) != 1:
        message = "`structured_outputs` takes one of choice, regex, json, json_object and grammar."
        raise RequestError(message, param="structured_outputs")
    param = f"structured_outputs.{next(iter(given))}"
    if body.response_format and body.response_format.type != "text":
        raise RequestError(f"`{param}` cannot be used beside a JSON format.", param=param)
    if isinstance(body, ChatBody) and body.tool_choice not in (None, "none", "auto"):
        raise RequestError(f"`{param}` cannot be used when a tool must be called.", param=param)
    if wanted.json_object:
        body.response_format = ResponseFormat("json_object")
    elif wanted.json is not None:
        schema = JsonSchema("answer", _parsed(wanted.json, param))
        body.response_format = ResponseFormat("json_schema", schema)
    else:
        if problem := _regex_problem(wanted.regex) or _grammar_problem(wanted.grammar):
            raise RequestError(f"`{param}` {problem}.", param=param)
        return None
    body.structured_outputs = None
    return param


def _parsed(schema: str | Schema, param: str) -> Schema:
    try:
        return msgspec.json.decode(schema, type=dict) if isinstance(schema, str) else schema
    except (msgspec.DecodeError, RecursionError):
        raise RequestError(f"`{param}` is not a JSON object.", param=param) from None


def _prepare_tools(body: ChatBody) -> None:
    """Set `tool_schemas` to the schemas to enforce. `tools` is kept, as the prompt shows it."""
    if body.tool_choice == "none":
        return
    rewritten: list[Schema | None] = []
    for index, function in enumerate(tool.function for tool in body.tools or ()):
        schema = function.parameters or {}
        if function.strict:
            rewritten.append(_for_engine(schema, f"tools[{index}]"))
        elif body.tool_choice in (None, "auto"):
            rewritten.append(None)
        else:  # Some of vLLM's parsers enforce the schema of a forced call, strict or not.
            result = _rewrite(msgspec.json.encode(schema), settings.MAX_SCHEMA_BYTES)
            rewritten.append(_ANY_OBJECT if isinstance(result, str) else result)
    if any(schema is not None for schema in rewritten):
        body.tool_schemas = rewritten


def _for_engine(schema: Schema, param: str) -> Schema | None:
    """The rewritten schema, or None if the engine can take it unchanged."""
    result = _rewrite(msgspec.json.encode(schema), settings.MAX_SCHEMA_BYTES)
    if isinstance(result, str):
        raise RequestError(f"The schema in `{param}` cannot be used: {result}.", param=param)
    return result


@functools.lru_cache(maxsize=128)
def _rewrite(encoded: bytes, max_added_bytes: int) -> Schema | str | None:
    """The new schema, None if unchanged, or an error text. Cached, as files repeat schemas."""
    given = msgspec.json.decode(encoded)
    try:
        rewritten = schemas.for_engine(given, max_added_bytes=max_added_bytes)
    except schemas.SchemaError as error:
        return str(error)
    if is_deeper(rewritten, _VLLM_SCHEMA_DEPTH):
        return f"it is nested more than {_VLLM_SCHEMA_DEPTH} levels deep"
    return None if rewritten == given else rewritten


@functools.lru_cache(maxsize=32)
def _regex_problem(regex: str | None) -> str | None:
    if regex is None:
        return None
    if not regex or "\0" in regex:
        return "is empty, or has a NUL character"
    try:
        patterns.parse(regex)
    except patterns.PatternError as error:
        return str(error)
    for part in _REGEX_PART.finditer(regex):
        if part["unsupported"]:
            return f"has {regex[part.start() : part.end() + 2]!r}, which the engine cannot enforce"
    return None


@functools.lru_cache(maxsize=32)
def _grammar_problem(grammar: str | None) -> str | None:
    """Describe a common mistake in the grammar, if any. Only the engine can find them all."""
    if grammar is None:
        return None
    if "::=" not in grammar:
        has_start = re.search(r"^[ \t]*[?!]?start\b", grammar, re.MULTILINE)
        return None if has_start else "needs a rule `root ::= ...` (EBNF) or `start: ...` (Lark)"
    rules = _GRAMMAR_TEXT.sub(" ", grammar)
    if rules.count("(") != rules.count(")"):
        return "has a parenthesis that is not closed"
    if re.search(r"\b[A-Z]\w*\(", rules):  # xgrammar's macros have their own keywords.
        return None
    names = re.findall(r"([A-Za-z_][\w.-]*+)\s*(::=)?", rules)
    defined = {name for name, mark in names if mark}
    missing = {"root", *(name for name, _ in names)} - defined
    return f"does not define the rule {min(missing)!r:.80}" if missing else None


def check_size(value: Any, param: str) -> None:
    if problem := _size_problem(msgspec.json.encode(value), settings.MAX_SCHEMA_BYTES):
        raise RequestError(f"`{param}` {problem}.", param=param)


def _size_problem(encoded: bytes, max_bytes: int) -> str | None:
    if len(encoded) > max_bytes:
        return f"is larger than {max_bytes:,} bytes"
    # A quote inside a string is escaped, so this finds only keys.
    if b'"$ref"' in encoded and re.search(rb'[{,]"\$ref":"(?!#)', encoded):
        return "has a `$ref` that points outside the schema: it must start with #"
    return None
