"""The allow-list of body fields. What the engine gets is written anew from these types.

vLLM's own request types accept far more, such as `priority`, `cache_salt`, `chat_template` and
media URLs, none of which a customer may set.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
Prompts = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]

# OpenAI's fields that mean nothing in a batch here. They are dropped, so that files move unchanged.
IGNORED_FIELDS = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "stream",
        "stream_options",
        "user",
    }
)


class ContentPart(Struct):
    type: str
    text: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct, kw_only=True):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Struct, omit_defaults=True):
    name: str
    schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TemplateOptions(Struct, omit_defaults=True, forbid_unknown_fields=True):
    enable_thinking: bool | None = None
    thinking: bool | None = None  # DeepSeek's and Kimi's name for it.


class ThinkingSwitch(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled"]


class Sampling(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    # vLLM's additions.
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None
    min_tokens: TokenId | None = None
    ignore_eos: bool = False


class Body(Sampling, kw_only=True):
    max_tokens: Positive | None = None
    n: Positive = 1
    response_format: ResponseFormat | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Meta(max_length=20)] | None = None
    chat_template_kwargs: TemplateOptions | None = None
    # Other services' ways to ask for thinking. `thinking.settle` moves them to the field above.
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSwitch | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # The answer goes on from the last message's text.


class CompletionBody(Body, kw_only=True):
    prompt: Prompts
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: str | None = None


class EmbeddingBody(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
