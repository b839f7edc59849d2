"""Each family's output, through our worker's arguments and vLLM's own parsers."""

import json

import msgspec
import pytest

from scheduling.prompts.families import FAMILIES
from tests.families.stand_ins import ANSWER, ARGUMENTS, STAND_INS, THOUGHT, TOOL
from workers.engines import RejectedError
from workers.engines.vllm.arguments import default_arguments, own_arguments, parse_arguments
from workers.messages import OwnArguments, TokenIds

pytestmark = pytest.mark.vllm

FORCED = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "track"}}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "object"}}}


def calls_of(message):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def test_every_family_has_a_stand_in_and_parsers_that_vllm_knows():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    for family in FAMILIES:
        assert family.name in {each.family for each in STAND_INS.values()}
        assert family.tool_parser in (None, *ToolParserManager.list_registered())
        for parser in (family.optional_parser, family.always_parser):
            assert parser in (None, *ReasoningParserManager.list_registered())


@pytest.mark.parametrize("name", STAND_INS)
def test_calls_and_reasoning_are_separated_from_the_content(serve, name):
    model, served = STAND_INS[name], serve(name)
    assert served.revision.traits.family == model.family
    answer = f"<|channel|>final<|message|>{ANSWER}<|return|>" if name == "gpt-oss" else ANSWER
    thought = THOUGHT if model.thoughts else None

    message, usage = served.ask(model.thoughts + answer, reasoning_effort="high")
    assert (message["content"], message.get("reasoning")) == (ANSWER, thought)
    # Parsers differ on whether the tags around the reasoning count.
    least, most = (len(served.core.encode(text or "")) for text in (thought, model.thoughts))
    assert least <= usage.reasoning_tokens <= most

    if model.call:
        message, _ = served.ask(model.thoughts + model.call, tools=[TOOL], enable_thinking=True)
        assert calls_of(message) == [("track", {"code": "A1"})]
        assert (message["content"] or None, message.get("reasoning")) == (None, thought)

    if served.revision.traits.thinking != "always":
        message, usage = served.ask(ANSWER)
        assert (message["content"], usage.reasoning_tokens) == (ANSWER, 0)

    # A forced call has a constraint, which the engine's backend accepts, from the first token.
    served.ask(answer, **FORCED)
    assert served.core.sampling.structured_outputs is not None
    if served.revision.traits.thinking != "always":
        served.ask("{}", response_format=SCHEMA)
        assert served.core.extras["reasoning_ended"] is not False


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral", "tekken", "unknown"])
def test_a_call_can_be_forced_where_no_parser_would_constrain_it(serve, name):
    served = serve(name)
    call = f'<tool_call>\n{{"name": "track", "arguments": {ARGUMENTS}}}\n</tool_call>'

    message, _ = served.ask(call, tools=[TOOL], tool_choice="required")
    assert "<tool_call>" in served.core.sampling.structured_outputs.structural_tag
    assert calls_of(message) == [("track", {"code": "A1"})]

    message, _ = served.ask(ARGUMENTS, **FORCED)
    assert served.core.sampling.structured_outputs.json == TOOL["function"]["parameters"]
    assert calls_of(message) == [("track", {"code": "A1"})]


@pytest.mark.parametrize("name", ["qwen3", "qwq", "deepseek-v3.1", "kimi-thinking"])
def test_reasoning_that_is_cut_off_or_cannot_be_switched_off_stays_out_of_the_content(serve, name):
    served = serve(name)
    unfinished = STAND_INS[name].thoughts.removesuffix("</think>")

    always = served.revision.traits.thinking == "always"
    message, usage = served.ask(unfinished, enable_thinking=not always)

    assert (message["content"], message["reasoning"]) == (None, THOUGHT)
    assert usage.reasoning_tokens == len(THOUGHT)


def test_a_prefilled_answer_is_not_taken_for_reasoning(serve):
    served = serve("qwq")

    def go_on(start, writes):
        messages = [{"role": "user", "content": "Late?"}, {"role": "assistant", "content": start}]
        message, usage = served.ask(writes, messages=messages, continue_final_message=True)
        return message["content"], message.get("reasoning"), usage.reasoning_tokens

    assert go_on("It is", " late.") == (" late.", None, 0)
    assert go_on("<think>Let", " me") == (None, " me", 3)


@pytest.mark.parametrize(("name", "thinks"), [("qwen3", True), ("qwen3.5", False)])
def test_a_model_of_the_last_release_thinks_as_its_template_does(serve, name, thinks):
    served = serve(name, as_released=True)

    message, _ = served.ask(STAND_INS[name].thoughts + ANSWER if thinks else ANSWER)
    assert (message["content"], bool(message.get("reasoning"))) == (ANSWER, thinks)
    assert [served.core.prompt_ids] == served.measured.prompts

    message, _ = served.ask("{}", response_format=SCHEMA)
    assert (message["content"], served.core.extras["reasoning_ended"]) == ("{}", True)


@pytest.mark.parametrize("as_released", [False, True])
def test_the_parsers_also_run_on_a_request_that_comes_as_token_ids(serve, as_released):
    model, served = STAND_INS["qwen3"], serve("qwen3", as_released=as_released)
    asks = {} if as_released else {"thinking": True}

    message, usage = served.ask_by_ids(model.thoughts + model.call, tools=[TOOL], **asks)
    assert (calls_of(message), message["reasoning"]) == ([("track", {"code": "A1"})], THOUGHT)
    assert usage.reasoning_tokens == len(THOUGHT)

    message, usage = served.ask_by_ids("{}", response_format=SCHEMA)
    assert (message["content"], usage.input_tokens) == ("{}", served.measured.worst.input)


def test_a_worker_with_no_parser_refuses_to_leave_the_choice_to_the_model(serve):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL], "max_tokens": 9}

    with pytest.raises(RejectedError, match="no parser"):
        serve("unknown").run(ANSWER, json.dumps(body))


def test_the_operators_parsers_win_also_from_a_config_file(serve, tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("tool-call-parser: pythonic\nreasoning-parser: deepseek_r1\ndtype: bfloat16")

    served = serve("qwen3", "--config", str(config))

    message, _ = served.ask(f'{THOUGHT}</think>[track(code="A1")]', tools=[TOOL])
    assert (calls_of(message), message["reasoning"]) == ([("track", {"code": "A1"})], THOUGHT)
    assert (served.options.dtype, served.options.enforce_eager) == ("bfloat16", True)
    assert served.engine.telemetry().own_arguments == OwnArguments(tool_parser=True)


def test_the_operators_template_wins_over_token_ids_even_after_a_chat_on_which_they_agree(serve):
    own = "{% if messages | length > 1 %}Be brief. {% endif %}" + STAND_INS["unknown"].template
    served = serve("unknown", "--chat-template", own)

    for turns in (1, 3):
        measured = served.measure(messages=[{"role": "user", "content": "Hi"}] * turns)
        packed = msgspec.msgpack.encode(TokenIds(0, measured.prompts))
        served.run(ANSWER, measured.body, token_ids={1: (packed, None)})

    assert served.core.renderer.tokenizer.decode(served.core.prompt_ids).startswith("Be brief.")


def test_the_control_plane_is_told_of_the_operators_arguments(tmp_path):
    def told(*arguments):
        return own_arguments(parse_arguments([*default_arguments(has_gpu=True), *arguments]))

    config = tmp_path / "vllm.yaml"
    config.write_text("default-chat-template-kwargs: {enable_thinking: true}")

    assert told("--enable-auto-tool-choice") is None
    assert told(f"--config={config}", "--chat-template", "{{ tools }}") == OwnArguments(
        chat_template=True, thinks_by_default=True
    )
