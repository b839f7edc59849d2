"""Model families: which of vLLM's parsers read a model's tool calls and its reasoning.

A model is identified first by its chat template, which shows the format that it was trained to
write, and only then by its architecture: a Llama may have been tuned to call tools as Qwen does.
This module does not need Django.
"""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scheduling.prompts.jinja import compile_template, takes_parts


class Renderer(enum.StrEnum):
    """What turns a chat into a prompt in vLLM. Only Jinja's prompts can be reproduced here."""

    JINJA = "jinja"
    OWN_CODE = "own_code"  # Jinja, with a tokenizer that needs `trust_remote_code`.
    HARMONY = "harmony"
    TEKKEN = "tekken"  # Mistral's library.
    MISTRAL = "mistral"  # The same, with an older SentencePiece tokenizer.
    DEEPSEEK = "deepseek"

    @property
    def uses_template(self) -> bool:
        return self in (Renderer.JINJA, Renderer.OWN_CODE)


class Thinking(enum.StrEnum):
    NEVER = "never"
    OPTIONAL = "optional"
    ALWAYS = "always"


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    tool_parser: str | None
    optional_parser: str | None = "qwen3"  # The reasoning parser if thinking is optional.
    always_parser: str | None = "deepseek_r1"  # The reasoning parser if it always thinks.
    markers: tuple[str, ...] = ()  # A model matches if its chat template has all of these,
    model_types: tuple[str, ...] = ()  # or else `model_type` starts with one of these
    name_part: str = ""  # and the repository's name contains this.
    token: str = ""  # The tool parser does not start unless the tokenizer has this.
    writes_think_tag: bool = False  # If its template has `</think>`, it writes `<think>`.


_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"

GPT_OSS = Family("gpt-oss", "openai", None, "openai_gptoss", markers=("<|channel|>", "<|message|>"))
MISTRAL = Family(
    "Mistral",
    "mistral",
    "mistral",
    markers=("[INST]",),
    model_types=("mistral", "ministral", "mixtral"),
    token="[TOOL_CALLS]",
)
OTHER = Family("other", None)

# The first that matches wins.
FAMILIES = (
    GPT_OSS,
    Family(
        "Qwen3-Coder, Qwen3.5",
        "qwen3_coder",
        markers=("<tool_call>", "<function=", "<parameter="),
        model_types=("qwen3",),
        name_part="coder",
    ),
    Family(
        "GLM-4.5 and later",
        "glm47",
        "glm47",
        "glm47",
        markers=("<arg_key>",),
        model_types=("glm4_moe", "glm4v_moe", "glm_moe", "glm5"),
    ),
    Family("Qwen", "hermes", markers=("<tool_call>", "arguments"), model_types=("qwen",)),
    Family("Llama 4", "llama4_pythonic", markers=("<|header_start|>",), model_types=("llama4",)),
    Family(
        "Llama 3",
        "llama3_json",
        markers=("<|start_header_id|>",),
        model_types=("llama", "mllama"),
        token="<|python_tag|>",
    ),
    MISTRAL,
    Family("Gemma 4", "gemma4", "gemma4", markers=("<|tool_call>",), model_types=("gemma4",)),
    Family("FunctionGemma", "functiongemma", markers=("<start_function_call>",)),
    Family("Gemma 2 and 3", None, markers=("<start_of_turn>",), model_types=("gemma",)),
    Family("DeepSeek V4.1", "deepseek_v41", "deepseek_v41", model_types=("deepseek_v41",)),
    Family("DeepSeek V4", "deepseek_v4", "deepseek_v4", model_types=("deepseek_v4",)),
    Family("DeepSeek V3.2", "deepseek_v32", "deepseek_v3", model_types=("deepseek_v32",)),
    Family(
        "DeepSeek V3, R1",
        "deepseek_v3",
        "deepseek_v3",
        markers=(_DEEPSEEK_CALLS, "```json"),
        token=_DEEPSEEK_CALLS,
    ),
    Family(
        "DeepSeek V3.1",
        "deepseek_v31",
        "deepseek_v3",
        markers=(_DEEPSEEK_CALLS,),
        model_types=("deepseek_v3",),
        token=_DEEPSEEK_CALLS,
    ),
    Family(
        "Kimi K2",
        "kimi_k2",
        "kimi_k2",
        "kimi_k2",
        markers=("<|tool_calls_section_begin|>",),
        model_types=("kimi_k2",),
        writes_think_tag=True,
    ),
    Family(
        "Phi-4",
        "phi4_mini_json",
        markers=("<|tool|>",),
        model_types=("phi3", "phi4"),
        writes_think_tag=True,
    ),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """What one model can do in a chat, and how vLLM must be set up for it."""

    family: str = OTHER.name
    renderer: Renderer = Renderer.JINJA
    has_exact_ids: bool = True  # A prompt's token ids, as made here, are those of vLLM.
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    shows_tools: bool = False  # The prompt tells the model of a request's tools.
    thinking: Thinking = Thinking.NEVER
    thinks_unasked: bool = False  # The template's default when a request does not say.

    @property
    def chooses_tools(self) -> bool:
        return self.shows_tools and self.tool_parser is not None

    @property
    def is_mistral_format(self) -> bool:
        return self.renderer in (Renderer.TEKKEN, Renderer.MISTRAL)

    def __str__(self) -> str:
        tools = f"tool calls by `{self.tool_parser}`" if self.chooses_tools else "forced calls only"
        parser = f" (`{self.reasoning_parser}`)" if self.reasoning_parser else ""
        thinking = "no thinking"
        if self.thinking is not Thinking.NEVER:
            verb = "always thinks" if self.thinking is Thinking.ALWAYS else "can think"
            thinking = verb + parser
        return f"family {self.family}; {tools}; {thinking}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFiles:
    """The input of `traits_of`, built from a `ModelSnapshot` or from the database."""

    repository: str
    model_type: str
    renderer: Renderer | None  # None if not recorded: it is then inferred from the template.
    templates: Mapping[str, str]
    special_tokens: Mapping[str, str]
    tokenizer: str  # The text of tokenizer.json.

    def has_token(self, token: str) -> bool:
        return any(json.dumps(token, ensure_ascii=a) in self.tokenizer for a in (False, True))


def traits_of(files: ModelFiles) -> Traits:
    family = _family_of(files)
    renderer = files.renderer or (Renderer.HARMONY if family is GPT_OSS else Renderer.JINJA)
    thinking, thinks_unasked = _thinking_of(files, family, renderer)
    return Traits(
        family=family.name,
        renderer=renderer,
        # With no recorded renderer, a Mistral model may be in its own format.
        has_exact_ids=renderer is Renderer.JINJA
        and (bool(files.renderer) or family is not MISTRAL),
        # A model registered without a type keeps the parser that it has been served with.
        tool_parser=family.tool_parser or (None if files.model_type else "hermes"),
        reasoning_parser=_reasoning_parser(files, family, renderer, thinking),
        shows_tools=_shows_tools(files, renderer),
        thinking=thinking,
        thinks_unasked=thinks_unasked,
    )


def _family_of(files: ModelFiles) -> Family:
    if files.renderer is Renderer.HARMONY:
        return GPT_OSS
    if files.renderer in (Renderer.TEKKEN, Renderer.MISTRAL):
        return MISTRAL if files.has_token(MISTRAL.token) else OTHER
    source = "" if files.renderer is Renderer.DEEPSEEK else "".join(files.templates.values())
    name = files.repository.rpartition("/")[2].lower()
    # Only gpt-oss itself is given Harmony's parser, whatever another model's template says.
    known = [each for each in FAMILIES if each is not GPT_OSS or files.renderer is None]
    usable = [each for each in known if not each.token or files.has_token(each.token)]
    by_template = (f for f in usable if f.markers and all(marker in source for marker in f.markers))
    of_type = (f for f in usable if files.model_type.startswith(f.model_types))
    by_type = (f for f in of_type if f.name_part in name)
    return next(by_template, None) or next(by_type, OTHER)


def _thinking_of(files: ModelFiles, family: Family, renderer: Renderer) -> tuple[Thinking, bool]:
    """The model's thinking mode, and whether it thinks when a request does not say."""
    if renderer is Renderer.HARMONY:
        return Thinking.ALWAYS, True
    if renderer is Renderer.DEEPSEEK:
        return Thinking.OPTIONAL, family.tool_parser != "deepseek_v32"
    if family is MISTRAL:
        return Thinking.OPTIONAL if files.has_token("[THINK]") else Thinking.NEVER, False
    default = _sample_prompt(files)
    on, off = (_sample_prompt(files, enable_thinking=b, thinking=b) for b in (True, False))
    if on != off:
        return Thinking.OPTIONAL, default != off
    # Some models write `<think>` themselves, and their templates only strip earlier reasoning.
    # That proves nothing in other families: Qwen's templates do it for models that never think.
    may_write_tag = family.writes_think_tag or _DEEPSEEK_CALLS in files.templates.get("default", "")
    if default.rstrip().endswith("<think>") or (may_write_tag and _has_think_tag(files)):
        return Thinking.ALWAYS, True
    return Thinking.NEVER, False


def _reasoning_parser(
    files: ModelFiles, family: Family, renderer: Renderer, thinking: Thinking
) -> str | None:
    """vLLM's reasoning parser. None if the model never thinks: one would swallow its answer."""
    if family is MISTRAL:  # This parser takes only reasoning that is marked, by text or a token.
        is_needed = thinking is Thinking.OPTIONAL or renderer is Renderer.TEKKEN
        return family.optional_parser if is_needed else None
    if thinking is Thinking.NEVER:
        return None
    if thinking is Thinking.ALWAYS:
        # `deepseek_r1` does not start unless the tags are single tokens. `qwen3` reads text too.
        lacks_tokens = family.always_parser == "deepseek_r1" and not files.has_token("</think>")
        return "qwen3" if lacks_tokens else family.always_parser
    if family.optional_parser == "qwen3" and not _has_think_tag(files):
        return None
    return family.optional_parser


def _has_think_tag(files: ModelFiles) -> bool:
    return any("</think>" in source for source in files.templates.values())


def _shows_tools(files: ModelFiles, renderer: Renderer) -> bool:
    if not renderer.uses_template:
        return True
    text = {"type": "string", "description": "A text."}
    parameters = {"type": "object", "properties": {"text": text}, "required": ["text"]}
    function = {"name": "sample_tool", "description": "A tool.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    return "sample_tool" in _sample_prompt(files, tools=tools)


def _sample_prompt(files: ModelFiles, tools: Any = None, **switches: bool) -> str:
    """The prompt of a one-line chat, or "" if there is no template or it fails."""
    source = (tools and files.templates.get("tool_use")) or files.templates.get("default", "")
    try:
        content = [{"type": "text", "text": "Hi"}] if takes_parts(source) else "Hi"
        return compile_template(source).render(
            files.special_tokens,
            messages=[{"role": "user", "content": content}],
            tools=tools,
            documents=None,
            add_generation_prompt=True,
            strftime_now=lambda _: "",  # Two prompts must not differ by the clock alone.
            **switches,
        )
    except Exception:  # A template is a program, and may fail in any way.
        return ""
