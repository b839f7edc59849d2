"""The allow-list of body fields. The engine's request is rebuilt from these types.

vLLM's own request types accept far more, such as `priority`, `cache_salt`, `chat_template` and
media URLs, none of which a customer may set.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from workers.messages import MAX_STOP_STRINGS

# On a GPU, vLLM's sampler has room for 1,024 tokens in a list, and for 128 stop tokens including
# the model's own. A longer list is detected only inside the engine, and crashes it.
MAX_LISTED_TOKENS = 1024
MAX_STOP_TOKENS = 100

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenList = Annotated[list[TokenId], Meta(min_length=1, max_length=MAX_LISTED_TOKENS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
StopText = Annotated[str, Meta(min_length=1)]
Truncation = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Prompts = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]

# Fields with no effect here. They are dropped, so that files written for other services still run.
IGNORED_FIELDS = frozenset(
    {
        "access_programs",
        "background_options",
        "guided_decoding_backend",
        "image",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
        "stream",
        "stream_options",
        "user",
        "verbosity",
    }
)
# Validation writes these for the worker. A customer cannot.
INTERNAL_FIELDS = frozenset({"answer_shape", "given_schema", "tool_schemas"})
ATTACHMENT_PARTS = ("image_url", "input_image", "file", "input_file")


class StoredImage(Struct, frozen=True):
    """An image that was decoded and stored. JSON cannot spell one, so no customer can."""

    url: str
    tokens: int
    size_bytes: int


class ContentPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None  # Only a `StoredImage` is accepted; see `attachments`.


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct, kw_only=True):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # Validation moves these two to the fields above.
    refusal: str | None = None
    function_call: FunctionCall | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content if part.text)
        return self.content or ""


class Function(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct, kw_only=True):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | UnsetType | None = UNSET


class JsonSchema(Struct, omit_defaults=True):
    name: str
    schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct, omit_defaults=True, forbid_unknown_fields=True):
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    regex: str | None = None
    json: str | dict[str, Any] | None = None
    json_object: bool = False
    grammar: str | None = None
    disable_any_whitespace: bool = False  # Accepted, but whitespace is always disabled.


class TemplateOptions(Struct, omit_defaults=True, forbid_unknown_fields=True):
    enable_thinking: bool | None = None
    thinking: bool | None = None  # DeepSeek's and Kimi's name for it.


class ThinkingSwitch(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled"]


class Sampling(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    stop: StopText | Annotated[list[StopText], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: Annotated[dict[TokenId, Bias], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    # vLLM's additions.
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None
    min_tokens: TokenId | None = None
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    allowed_token_ids: TokenList | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: Truncation | None = None


class Body(Sampling, kw_only=True):
    max_tokens: Positive | None = None
    n: Positive = 1
    response_format: ResponseFormat | None = None
    prompt_logprobs: TopCount | None = None
    given_schema: dict[str, Any] | None = None  # The customer's, if the one above was rewritten.


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    # For each tool, the schema to enforce in place of its own, or None.
    tool_schemas: list[dict[str, Any] | None] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateOptions | None = None
    # Other services' ways to ask for thinking. `thinking.resolve` moves them to the field above.
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSwitch | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # The answer continues the last message's text.


class FunctionsChat(ChatBody, kw_only=True, tag_field="answer_shape", tag="function_call"):
    """A chat with the older `functions`. Its JSON starts with the tag, which settlement reads."""

    functions: list[Function] = []
    function_call: Literal["none", "auto"] | Function | None = None


class CompletionBody(Body, kw_only=True):
    prompt: Prompts
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: str | None = None


class EmbeddingBody(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate_prompt_tokens: Truncation | None = None
