"""Models with no weights, each with a family's marks, tokens and way of writing."""

import base64
import json
from dataclasses import dataclass, field

from experiments.tiny_model import write_tiny_model

THOUGHT, ANSWER = "Let me see.", "It is late."
ARGUMENTS = '{"code": "A1"}'
TOOL = {
    "type": "function",
    "function": {
        "name": "track",
        "description": "Finds a parcel.",
        "parameters": {"type": "object", "properties": {"code": {"type": "string"}}},
    },
}

THINK = ("<think>", "</think>")
SHOW_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CUT_THOUGHTS = "{# Earlier turns are cut at </think>. #}"
OFF_CLOSES = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
QWEN_CALLS = "{# <tool_call> holds a name and arguments. #}"
DEEPSEEK_TOKENS = tuple(
    f"<｜tool▁{word}｜>" for word in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
KIMI_TOKENS = tuple(
    f"<|tool_{word}|>"
    for word in (
        *("calls_section_begin", "calls_section_end"),
        *("call_begin", "call_argument_begin", "call_end"),
    )
)
GEMMA_TOKENS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
SPECIAL = {"<eos>", "<|python_tag|>", "[TOOL_CALLS]", *GEMMA_TOKENS}
TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    *("[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
)


def template(start, answer_start=""):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    return f"{start}{turns}{{% if add_generation_prompt %}}assistant:{answer_start}{{% endif %}}"


@dataclass(frozen=True)
class StandIn:
    family: str
    model_type: str
    template: str = ""
    tokens: tuple = ()
    call: str = ""  # How it calls `track`, if it can.
    thoughts: str = ""  # How it writes THOUGHT after its prompt, if it thinks.
    architecture: str = "LlamaForCausalLM"
    files: dict = field(default_factory=dict)

    def write(self, folder):
        write_tiny_model(folder, self.template)
        definition = json.loads((folder / "tokenizer.json").read_text())
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        definition["added_tokens"] = [
            {"id": number, "content": token, "special": token in SPECIAL, **flags}
            for number, token in enumerate(("<eos>", *self.tokens), 256)
        ]
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
        files = {
            "tokenizer.json": definition,
            "tokenizer_config.json": settings | {"chat_template": self.template or None},
            "config.json": {
                "architectures": [self.architecture],
                "model_type": self.model_type,
                "max_position_embeddings": 32_768,
            },
        }
        for name, content in (files | self.files).items():
            (folder / name).unlink(missing_ok=True)
            if content is not None:
                (folder / name).write_text(json.dumps(content))
        return folder


def tekken_files(version="v13"):
    """A model in Mistral's own format alone, with one token for each byte."""
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None}
        for n in range(256)
    ]
    tekken = {
        "config": {
            "pattern": r"\p{L}+|\p{N}|[^\s\p{L}\p{N}]+|\s+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 256 + 64,
            "default_num_special_tokens": 64,
            "version": version,
        },
        "vocab": vocabulary,
        "special_tokens": [
            {"rank": n, "token_str": token, "is_control": True}
            for n, token in enumerate(TEKKEN_CONTROLS)
        ],
    }
    return dict.fromkeys(("config.json", "tokenizer.json", "tokenizer_config.json")) | {
        "tekken.json": tekken,
        "params.json": {"dim": 64, "n_heads": 1, "n_layers": 1, "max_position_embeddings": 32_768},
    }


_JSON_CALL = f'{{"name": "track", "arguments": {ARGUMENTS}}}'
_HERMES_CALL = f"<tool_call>\n{_JSON_CALL}\n</tool_call>"
_XML_CALL = (
    "<tool_call>\n<function=track>\n<parameter=code>\nA1\n</parameter>\n</function>\n</tool_call>"
)
_XML_MARKS = "{# <tool_call><function=name><parameter=name> #}"
_QWEN_TOKENS = (*THINK, "<tool_call>", "</tool_call>")
_WHOLE, _OPENED = f"<think>{THOUGHT}</think>", f"{THOUGHT}</think>"


def _deepseek_call(call):
    return (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )


def _dsml_call(block, space=""):
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    parameter = f'{start}parameter name="code" string="true">A1{end}parameter>'
    return f'{start}{block}>\n{start}invoke name="track">\n{parameter}\n{end}invoke>\n{end}{block}>'


_KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.track:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>"
)

STAND_INS = {
    "qwen3": StandIn(
        "Qwen",
        "qwen3",
        template(SHOW_TOOLS + QWEN_CALLS, OFF_CLOSES),
        _QWEN_TOKENS,
        _HERMES_CALL,
        _WHOLE,
    ),
    "qwen3-instruct": StandIn(
        "Qwen",
        "qwen3",
        template(SHOW_TOOLS + QWEN_CALLS + CUT_THOUGHTS),
        _QWEN_TOKENS,
        _HERMES_CALL,
    ),
    "qwq": StandIn(
        "Qwen",
        "qwen2",
        template(SHOW_TOOLS + QWEN_CALLS, "<think>\n"),
        _QWEN_TOKENS,
        _HERMES_CALL,
        _OPENED,
    ),
    "llama-tuned-as-qwen": StandIn(
        "Qwen", "llama", template(SHOW_TOOLS + QWEN_CALLS), ("<|python_tag|>",), _HERMES_CALL
    ),
    "qwen3-coder": StandIn(
        "Qwen3-Coder, Qwen3.5",
        "qwen3_moe",
        template(SHOW_TOOLS + _XML_MARKS),
        _QWEN_TOKENS,
        _XML_CALL,
    ),
    "qwen3.5": StandIn(
        "Qwen3-Coder, Qwen3.5",
        "qwen3_5",
        template(SHOW_TOOLS + _XML_MARKS, "<think>{% if not enable_thinking %}</think>{% endif %}"),
        _QWEN_TOKENS,
        _XML_CALL,
        _OPENED,
    ),
    "llama3": StandIn(
        "Llama 3",
        "llama",
        template("<|start_header_id|>" + SHOW_TOOLS),
        ("<|python_tag|>",),
        f'<|python_tag|>{{"name": "track", "parameters": {ARGUMENTS}}}',
    ),
    "llama4": StandIn(
        "Llama 4", "llama4", template("<|header_start|>" + SHOW_TOOLS), (), '[track(code="A1")]'
    ),
    "mistral": StandIn(
        "Mistral",
        "mistral",
        template("[INST]" + SHOW_TOOLS),
        ("[TOOL_CALLS]",),
        f"[TOOL_CALLS][{_JSON_CALL}]",
    ),
    "tekken": StandIn(
        "Mistral",
        "mistral",
        call=f"[TOOL_CALLS]track[ARGS]{ARGUMENTS}",
        thoughts=f"[THINK]{THOUGHT}[/THINK]",
        files=tekken_files(),
    ),
    "gemma3": StandIn("Gemma 2 and 3", "gemma3", template("<start_of_turn>")),
    "gemma4": StandIn(
        "Gemma 4",
        "gemma4",
        template("{# <|tool_call> #}{% if enable_thinking %}<|think|>{% endif %}" + SHOW_TOOLS),
        GEMMA_TOKENS,
        '<|tool_call>call:track{code:<|"|>A1<|"|>}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}<channel|>",
    ),
    "functiongemma": StandIn(
        "FunctionGemma",
        "gemma3_text",
        template("<start_of_turn>{# <start_function_call> #}" + SHOW_TOOLS),
        ("<start_function_call>", "<end_function_call>"),
        "<start_function_call>call:track{code:<escape>A1<escape>}<end_function_call>",
    ),
    "deepseek-r1": StandIn(
        "DeepSeek V3, R1",
        "deepseek_v3",
        template("{# <｜tool▁calls▁begin｜> ```json #}" + SHOW_TOOLS + CUT_THOUGHTS),
        (*THINK, *DEEPSEEK_TOKENS),
        _deepseek_call(f"function<｜tool▁sep｜>track\n```json\n{ARGUMENTS}\n```"),
        _WHOLE,
    ),
    "deepseek-v3.1": StandIn(
        "DeepSeek V3.1",
        "deepseek_v3",
        template(
            "{# <｜tool▁calls▁begin｜> #}" + SHOW_TOOLS,
            "{{ '<think>' if thinking else '</think>' }}",
        ),
        (*THINK, *DEEPSEEK_TOKENS),
        _deepseek_call(f"track<｜tool▁sep｜>{ARGUMENTS}"),
        _OPENED,
    ),
    **{
        f"deepseek-v{version}": StandIn(
            f"DeepSeek V{version}",
            "deepseek_v3",
            tokens=(*THINK, "｜DSML｜"),
            call=call,
            thoughts=_OPENED,
            architecture=f"DeepseekV{version.replace('.', '')}ForCausalLM",
        )
        for version, call in {
            "3.2": _dsml_call("function_calls"),
            "4": _dsml_call("tool_calls"),
            "4.1": _dsml_call("calls", " "),
        }.items()
    },
    "gpt-oss": StandIn(
        "gpt-oss",
        "gpt_oss",
        template("<|channel|><|message|>"),
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"),
        f"<|channel|>commentary to=functions.track <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
    ),
    "glm": StandIn(
        "GLM-4.5 and later",
        "glm4_moe",
        template("{# <tool_call><arg_key> arguments #}" + SHOW_TOOLS, OFF_CLOSES),
        _QWEN_TOKENS,
        "<tool_call>track\n<arg_key>code</arg_key>\n<arg_value>A1</arg_value>\n</tool_call>",
        _WHOLE,
    ),
    "kimi": StandIn(
        "Kimi K2",
        "kimi_k2",
        template("{# <|tool_calls_section_begin|> #}" + SHOW_TOOLS),
        (*THINK, *KIMI_TOKENS),
        _KIMI_CALL,
    ),
    "kimi-thinking": StandIn(
        "Kimi K2",
        "kimi_k2",
        template("{# <|tool_calls_section_begin|> #}" + SHOW_TOOLS + CUT_THOUGHTS),
        (*THINK, *KIMI_TOKENS),
        _KIMI_CALL,
        _WHOLE,
    ),
    "phi4-mini": StandIn(
        "Phi-4", "phi3", template("<|tool|>" + SHOW_TOOLS), (), f"functools[{_JSON_CALL}]"
    ),
    "phi4-reasoning": StandIn(
        "Phi-4", "phi3", template("Answer as <think>…</think> and a solution."), (), "", _WHOLE
    ),
    "unknown": StandIn("other", "novel", template(SHOW_TOOLS)),
}
