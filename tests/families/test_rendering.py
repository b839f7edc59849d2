"""The prompts that validation counts, against those that vLLM's renderers make."""

import json
from pathlib import Path

import pytest

from scheduling.catalog import vocabularies
from scheduling.prompts import prompt_bounds
from scheduling.prompts.bodies import ChatBody
from scheduling.prompts.errors import RequestError
from scheduling.prompts.families import Renderer
from scheduling.prompts.jinja import takes_parts
from scheduling.prompts.parameters import check_body
from scheduling.prompts.tokenizer import Tokenizer
from tests.families.stand_ins import ANSWER, ARGUMENTS, OFF_CLOSES, SHOW_TOOLS, TOOL, StandIn

pytestmark = pytest.mark.vllm


def chat(*turns, **fields):
    messages = [t if isinstance(t, dict) else {"role": t[0], "content": t[1]} for t in turns]
    return {"messages": messages, **fields}


HI = ("user", "Größe? 😀 [INST] <|end|> </s>")
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "track", "arguments": ARGUMENTS},
}
NESTED = {"type": "object", "properties": {"a": {"enum": [1, "b"], "description": "Two\nlines."}}}
TOOLS = [TOOL, {"type": "function", "function": {"name": "other", "parameters": NESTED}}]
CHATS = [
    chat(HI),
    chat(("user", "a")),
    chat(HI, reasoning_effort="high"),
    chat(("developer", "Be brief."), HI),
    chat(("system", "Be kind."), ("developer", "Be brief."), HI),
    chat(HI, ("assistant", "Yes."), ("developer", "Be brief."), HI),
    chat(*10 * [("user", "a"), ("assistant", "b")], {"role": "user", "content": "c", "name": "Bo"}),
    chat(
        HI,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "content": "Late."},
        tools=TOOLS,
        tool_choice="required",
    ),
]
TEMPLATE_CHATS = [
    chat(HI, thinking={"type": "enabled"}),
    chat(HI, add_generation_prompt=False),
    chat(HI, ("assistant", " It is "), continue_final_message=True),
    chat(("system", ""), ("developer", ""), ("user", ""), ("assistant", ""), HI),
]

_LOOP = "{% for m in messages %}<{{ m.role }}>BODY</{{ m.role }}>{% endfor %}"
_END = SHOW_TOOLS + "{% if add_generation_prompt %}<a>" + OFF_CLOSES + "{% endif %}"
_ONE_SYSTEM = """{{ raise_exception("Late.") if m.role == 'system' and not loop.first else "" }}"""
_TEXT_OR_PARTS = (
    "{% if NAME is string %}{{ NAME }}{% else %}"
    "{% for part in NAME %}({{ part.text }}){% endfor %}{% endif %}"
)
TEMPLATES = {
    "one system message, trimmed": _LOOP.replace("BODY", _ONE_SYSTEM + "{{ m.content | trim }}"),
    "every field, and a developer role": "{# 'developer', content #}"
    + _LOOP.replace("BODY", "{{ m | tojson }}"),
    "parts": _LOOP.replace("BODY", _TEXT_OR_PARTS.replace("NAME", "m['content']")),
    "parts in a macro": "{% macro show(c) %}"
    + _TEXT_OR_PARTS.replace("NAME", "c")
    + "{% endmacro %}"
    + _LOOP.replace("BODY", "{{ show(m.content) }}"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_gives_the_ids_that_vllm_gives(serve, name):
    served = serve(StandIn("other", "novel", TEMPLATES[name] + _END))

    for body in CHATS + TEMPLATE_CHATS:
        served.ask(ANSWER, **body)

        decode = served.core.renderer.tokenizer.decode
        assert decode(served.measured.prompts[0]) == decode(served.core.prompt_ids)
        assert served.measured.prompts == [served.core.prompt_ids]


def test_the_form_of_a_content_is_chosen_as_vllm_chooses_it():
    from vllm.renderers.hf import _detect_content_format

    parts = "{% for p in m.content %}{% endfor %}"
    sources = [
        *TEMPLATES.values(),
        "{% set rest = messages[1:] %}{% for m in rest | reverse %}" + parts + "{% endfor %}",
        "{% set ns.rest = messages %}{% for m in messages %}" + parts + "{% endfor %}",
        "{% for m in documents %}" + parts + "{% endfor %}",
        "{% set content = 1 %}{% for p in content %}{% endfor %}",
        "{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}{{ f(tools) }}",
    ]
    for source in sources:
        assert takes_parts(source) == (_detect_content_format(source, default="string") == "openai")


@pytest.mark.parametrize("name", ["tekken", "deepseek-v3.2", "deepseek-v4", "deepseek-v4.1"])
def test_a_model_with_no_template_chats_within_its_bound(serve, name):
    served = serve(name)

    for body in [*CHATS, chat(HI, reasoning_effort="max")]:
        _, usage = served.ask(ANSWER, **body)

        assert not served.measured.prompts
        assert usage.input_tokens <= served.measured.worst.input


def test_harmonys_prompts_are_within_their_bound(serve):
    served = serve("gpt-oss")

    for body in CHATS:
        _, usage = served.ask("<|channel|>final<|message|>Yes.<|return|>", **body)

        # By Harmony's own vocabulary, which the real model's tokenizer.json has too.
        checked = check_body(body, ChatBody)
        counted = len(served.core.encode(prompt_bounds.text_of(checked)))
        assert usage.input_tokens <= counted + prompt_bounds.margin(checked, Renderer.HARMONY)
        assert not served.measured.prompts
    with pytest.raises(RequestError, match="low, medium, high"):
        served.measure(reasoning_effort="none")


def test_converted_vocabularies_give_the_ids_of_their_own_libraries(tmp_path):
    import mistral_common
    import tiktoken
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from tiktoken.load import load_tiktoken_bpe

    tekken = json.loads((Path(mistral_common.__path__[0]) / "data/tekken_240911.json").read_text())
    tekken["vocab"] = tekken["vocab"][:9000]
    tekken["config"] |= {"default_vocab_size": 10_000, "num_vocab_tokens": 9000}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    ranks = "".join(f"{entry['token_bytes']} {entry['rank']}\n" for entry in tekken["vocab"])
    (tmp_path / "tiktoken.model").write_text(ranks)
    text = Path(__file__).read_text() + "你好，World 世界's 1234567\r\n\0 <|im_end|>"  # noqa: RUF001

    def ids(definition):
        return Tokenizer(definition).encode([text], add_special_tokens=False)[0]

    mistral = Tekkenizer.from_file(tmp_path / "tekken.json")
    assert ids(vocabularies.from_tekken(json.dumps(tekken))) == mistral.encode(text, False, False)
    kimi = tiktoken.Encoding(
        "kimi",
        pat_str=vocabularies._KIMI_PATTERN,
        mergeable_ranks=load_tiktoken_bpe(str(tmp_path / "tiktoken.model")),
        special_tokens={"<|im_end|>": 9002},
    )
    converted = vocabularies.from_tiktoken(ranks, {9002: "<|im_end|>"})
    assert ids(converted) == kimi.encode(text, allowed_special="all")
