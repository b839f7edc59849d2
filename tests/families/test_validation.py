"""What the control plane makes of a model's family. No engine is needed."""

import base64
import json
from dataclasses import replace
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone

from inferenceflow.api.served_models import ModelSerializer
from scheduling.catalog.served_models import register_model
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import ServedModel
from scheduling.prompts.errors import RequestError
from scheduling.prompts.families import FAMILIES
from tests.factories import CHAT
from tests.families.stand_ins import STAND_INS, TOOL, StandIn, template
from tests.manual.pages import ROOT

HELLO = [{"role": "user", "content": "Hello"}]
FORCED = {"type": "function", "function": {"name": "track"}}


def measure(model, endpoint=CHAT, **body):
    prompt = {"messages": HELLO} if endpoint == CHAT else {}
    (measured,) = TokenCounter(model.current_revision, endpoint).measure([prompt | body])
    return measured


def thinks(model, endpoint=CHAT, **body):
    """By the prompt of the `qwen3` stand-in, which closes its thoughts at once if they are off."""
    measured = measure(model, endpoint, **body)
    end_of_thoughts = 258
    return end_of_thoughts not in measured.prompts[0]


def capabilities(model):
    return ModelSerializer(model).data["inferenceflow"]["capabilities"]


def add_worker(model, name="w", *, silent=False, **own):
    seen = timezone.now() - timedelta(hours=silent)
    telemetry = {"own_arguments": own} if own else {}
    model.workers.create(name=name, state="ready", last_seen_at=seen, telemetry=telemetry)


def test_a_new_model_thinks_only_when_asked(register):
    model = register("qwen3")

    for fields in (
        {"reasoning_effort": "low"},
        {"enable_thinking": True},
        {"thinking": True},
        {"thinking": {"type": "enabled"}},
        {"chat_template_kwargs": {"thinking": True}},
        {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
    ):
        assert thinks(model, **fields), fields
    for fields in (
        {},
        {"reasoning_effort": "none"},
        {"thinking": False, "reasoning_effort": "low"},
    ):
        assert not thinks(model, **fields), fields
    assert thinks(model, "/v1/responses", input="Hi", reasoning={"effort": "low"})
    assert not thinks(model, "/v1/responses", input="Hi")
    assert "both on and off" in str(measure(model, thinking=True, enable_thinking=False))

    # The stored body says it in the one way that every worker's vLLM reads.
    stored = json.loads(measure(model, thinking={"type": "disabled"}).body)
    assert stored.keys() == {"messages", "max_tokens", "chat_template_kwargs"}
    assert stored["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False}


def test_the_operator_changes_the_default(register, capsys):
    folder = register("qwen3").current_revision.repository

    call_command("register_model", folder, "--thinking", "on")
    model = register_model(folder)

    assert "can think (`qwen3`), on by default" in capsys.readouterr().out
    assert thinks(model)
    assert not thinks(model, reasoning_effort="none")
    add_worker(model, thinks_by_default=False)
    assert not thinks(model)


def test_a_model_of_the_last_release_keeps_its_thinking_and_its_tools(register):
    model = register("qwen3", as_released=True)
    revision = model.current_revision

    assert thinks(model)
    assert "chat_template_kwargs" not in measure(model).body
    assert revision.spec.reasoning_parser == "qwen3"
    again = register_model(revision.repository)
    assert (again.current_revision, again.thinks_by_default) == (revision, None)

    unknown = register("unknown", as_released=True, name="unknown")
    assert not isinstance(measure(unknown, tools=[TOOL]), RequestError)


@pytest.mark.parametrize("name", ["gpt-oss", "llama3", "mistral", "glm", "qwen3-coder"])
def test_a_template_alone_tells_the_parsers_of_an_earlier_registration(register, name):
    recorded = register(name).current_revision

    earlier = register(name, as_released=True).current_revision

    assert earlier.spec == recorded.spec
    assert earlier.traits.has_exact_ids == (name not in ("gpt-oss", "mistral"))


@pytest.mark.parametrize(
    ("stand_in", "cause"),
    [
        (StandIn("", "llama", template("")), "leaves the tools out"),
        (replace(STAND_INS["qwen3"], template=template("")), "leaves the tools out"),
        (STAND_INS["unknown"], "no parser"),
    ],
)
def test_a_model_that_cannot_choose_a_tool_is_not_asked_to(register, stand_in, cause):
    model = register(stand_in)

    for choice in ({}, {"tool_choice": "auto"}):
        rejection = measure(model, tools=[TOOL], **choice)
        assert (rejection.param, cause in str(rejection)) == ("tools", True)
    flat = {"type": "function", **TOOL["function"]}
    assert cause in str(measure(model, "/v1/responses", input="Hi", tools=[flat]))
    for choice in ("none", "required", FORCED):
        assert not isinstance(measure(model, tools=[TOOL], tool_choice=choice), RequestError)
    assert capabilities(model)["tool_choice"] == ["none", "required", "function"]


def test_the_operators_parser_and_template_let_a_model_choose(register):
    model = register("gemma3")

    def may_choose():
        accepted = not isinstance(measure(model, tools=[TOOL]), RequestError)
        assert accepted == ("auto" in capabilities(model)["tool_choice"])
        return accepted

    add_worker(model, "stopped", silent=True, tool_parser=True, chat_template=True)
    assert may_choose()
    add_worker(model, "parser-only", tool_parser=True)
    assert not may_choose()


@pytest.mark.parametrize(
    ("name", "thinking", "by_default", "exact"),
    [
        ("qwen3", "optional", False, True),
        ("qwen3-instruct", "never", False, True),
        ("gpt-oss", "always", True, False),
        ("deepseek-v3.2", "optional", False, False),
    ],
)
def test_the_api_says_what_a_model_can_do(register, name, thinking, by_default, exact):
    assert capabilities(register(name)) == {
        "tool_choice": ["none", "auto", "required", "function"],
        "thinking": thinking,
        "thinks_by_default": by_default,
        "exact_input_tokens": exact,
        "images": False,
        "exact_image_tokens": False,
    }


def test_mistrals_own_format_is_counted_by_a_bound_on_every_endpoint(register):
    model = register("tekken")

    chat = measure(model, chat_template_kwargs={"enable_thinking": True})
    completion = measure(model, "/v1/completions", prompt="Hello")

    assert json.loads(chat.body).keys() == {"messages", "max_tokens", "reasoning_effort"}
    assert (completion.prompts, completion.worst.input) == ((), len("Hello") + 2)
    assert model.current_revision.spec.tokenizer_mode == "mistral"


def test_kimi_is_registered_from_its_tiktoken_file(db, tmp_path):
    folder = STAND_INS["kimi"].write(tmp_path)
    (folder / "tokenizer.json").unlink()
    lines = (f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))
    (folder / "tiktoken.model").write_text("".join(lines))

    model = register_model(str(folder), name="kimi")

    measured = measure(model)
    assert model.current_revision.spec.tool_parser == "kimi_k2"
    assert not measured.prompts
    assert measured.worst.input >= len("user: Hello\nassistant:")


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, 32_768),
        ({"model_type": "novel", "max_sequence_length": 4096}, 4096),
        ({"model_type": "novel"}, 2048),
    ],
)
def test_a_config_need_not_state_its_context(register, config, context):
    register(replace(STAND_INS["gemma3"], files={"config.json": config}))

    assert ServedModel.objects.get().current_revision.context_length == context


def test_the_docs_list_every_family_with_its_tool_parser():
    page = (ROOT / "docs/models.md").read_text()

    for family in FAMILIES:
        parser = f"`{family.tool_parser}`" if family.tool_parser else "none"
        assert f"| {family.name} | {parser}" in page
