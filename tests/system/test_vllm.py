"""The whole stack on real vLLM. One engine serves every test here, as a start takes minutes."""

import json
import re

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from inferenceflow.stack.options import CPU_MODEL, StackOptions
from tests.stacks import chat_line, prepared_stack
from tests.system.running import Running
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

SLOTS = 8
SMALL_CACHE = {"VLLM_CPU_KVCACHE_SPACE": "1"}  # GiB. Filling it is part of the start.
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
    "required": ["city", "capital"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    options = StackOptions(model=CPU_MODEL, slots=SLOTS, durable=False, env=SMALL_CACHE)
    with prepared_stack(tmp_path_factory.mktemp("vllm"), options) as stack:
        running = Running(stack)
        yield running
        running.assert_reconciled()


def in_the_engine(running):
    """By vLLM's own count."""
    ((telemetry,),) = running.query("SELECT telemetry FROM scheduling_worker")
    return telemetry.get("running")


def ask(text):
    return [{"role": "user", "content": text}]


def test_the_engines_counters_add_up_to_the_usage(running):
    def totals():
        sums = (
            "sum(input_tokens + cached_tokens), sum(output_tokens), sum(cached_tokens), sum(steps)"
        )
        return [n or 0 for n in running.query(f"SELECT {sums} FROM scheduling_workersample")[0]]

    counted = "SELECT (telemetry->'counters'->>'output_tokens')::int FROM scheduling_worker"
    assert wait_until(lambda: running.query(counted) == [(totals()[1],)], 20)
    before = totals()
    # Longer than a step's budget, and than a block of the prefix cache.
    body = {"messages": ask("word " * 400), "max_tokens": 10, "ignore_eos": True}
    usage = running.wait(running.submit([chat_line(f"r{n}", **body) for n in range(4)])).usage
    assert wait_until(lambda: totals()[1] >= before[1] + usage.output_tokens, 20)

    prompt, output, cached, steps = (now - then for now, then in zip(totals(), before, strict=True))
    assert (prompt, output) == (usage.input_tokens, usage.output_tokens)
    assert cached == usage.input_tokens_details.cached_tokens > 0
    assert 10 <= steps < output


def test_openai_parameters_work_and_bad_requests_fail_alone(running):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    unusable = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nonsense"}}}
    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
    choice = {"type": "function", "function": {"name": "visit"}}
    greedy = {"temperature": 0, "max_tokens": 60}
    lines = [
        chat_line("schema", messages=ask("Describe Paris."), response_format=schema, **greedy),
        chat_line("tool", messages=ask("Visit Rome."), tools=[tool], tool_choice=choice, **greedy),
        chat_line("choices", n=2, max_tokens=4, logprobs=True, top_logprobs=3),
        chat_line("stop", messages=ask("What is the capital of France?"), stop="Paris", **greedy),
        chat_line("seed-1", messages=ask("Tell a story."), seed=7, max_tokens=8),
        # Not the same body, which would run once.
        chat_line("seed-2", messages=ask("Tell a story."), seed=7, max_tokens=8, stop="@@"),
        chat_line("too-long", messages=ask("word " * 9000)),
        chat_line("bad-schema", response_format=unusable),
    ]
    batch = running.wait(running.submit(lines))

    bodies = running.bodies(batch.output_file_id)
    choices = {key: ChatCompletion.model_validate(body).choices for key, body in bodies.items()}
    assert json.loads(choices["schema"][0].message.content).keys() == {"city", "capital"}
    (call,) = choices["tool"][0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"city", "capital"}
    assert [len(choice.logprobs.content[0].top_logprobs) for choice in choices["choices"]] == [3, 3]
    assert choices["stop"][0].message.content.endswith("France is ")
    assert choices["seed-1"][0].message.content == choices["seed-2"][0].message.content

    errors = running.bodies(batch.error_file_id)
    assert errors.keys() == {"too-long", "bad-schema"}
    assert errors["too-long"]["error"]["code"] == "context_length_exceeded"
    running.assert_billed_for_its_answers(batch)


def test_vllms_own_parameters_work_and_are_billed_for_what_ran(running):
    greedy = {"temperature": 0, "max_tokens": 40}
    comma, backslash, newline = 28, 76, 198  # Token ids.
    prefilled = [*ask("Count."), {"role": "assistant", "content": "1, 2, 3,"}]
    note = {"type": "string", "minLength": 2, "maxLength": 3}
    tags = {"type": "array", "items": {"type": "boolean"}, "maxItems": 1, "uniqueItems": True}
    schema = {"properties": {"note": note, "tags": tags}, "required": ["note", "tags"]}
    tool = {"type": "function", "function": {"name": "jot", "parameters": schema, "strict": True}}
    bodies = {
        "choice": {"structured_outputs": {"choice": ["red", "green"]}},
        "regex": {"guided_regex": r"[A-Z]{2}-\d{3}"},
        "grammar": {"extra_body": {"guided_grammar": 'root ::= "a" "b"{2}'}},
        "prefilled": {"messages": prefilled, "continue_final_message": True, "max_tokens": 2},
        "stopped": {
            "messages": prefilled,
            "continue_final_message": True,
            "stop_token_ids": [comma],
        },
        "allowed": {"allowed_token_ids": [comma], "max_tokens": 3},
        "scored": {"prompt_logprobs": 1, "max_tokens": 1},
        "cut": {"messages": ask("word " * 9000), "truncate_prompt_tokens": 20, "max_tokens": 1},
        "escapes": {"guided_json": note, "logit_bias": {backslash: 100}},
        "padded": {
            "tools": [tool],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "logit_bias": {newline: 100},
            "max_tokens": 80,
        },
        "older": {
            "functions": [{"name": "visit", "parameters": CITY}],
            "function_call": {"name": "visit"},
            "max_tokens": 16,
        },
    }
    batch = running.wait(running.submit([chat_line(k, **greedy | v) for k, v in bodies.items()]))

    assert running.bodies(batch.error_file_id) == {}
    answers = running.bodies(batch.output_file_id)
    messages = {k: ChatCompletion.model_validate(a).choices[0].message for k, a in answers.items()}
    assert messages["choice"].content in ("red", "green")
    assert re.fullmatch(r"[A-Z]{2}-\d{3}", messages["regex"].content)
    texts = [messages[key].content for key in ("grammar", "prefilled", "allowed")]
    assert texts == ["abb", " 4", ",,,"]
    assert answers["stopped"]["usage"]["completion_tokens"] == 3
    scores = answers["scored"]["prompt_logprobs"]
    assert (scores[0], len(scores)) == (None, answers["scored"]["usage"]["prompt_tokens"])
    assert all(each["logprob"] <= 0 for position in scores[1:] for each in position.values())
    assert answers["cut"]["usage"]["prompt_tokens"] == 20
    assert json.loads(messages["escapes"].content) == "\\" * 3
    assert 2 <= len(json.loads(messages["padded"].tool_calls[0].function.arguments)["note"]) <= 3
    assert (messages["older"].function_call.name, messages["older"].tool_calls) == ("visit", None)
    running.assert_billed_for_its_answers(batch)


def test_validation_counts_the_same_input_tokens_as_the_engine(running):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    conversation = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in ("Be", "brief")]},
        {"role": "user", "content": "Größe? 😀 \0 <|im_end|>"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
    ]
    line = chat_line("a", messages=conversation, max_tokens=1)
    with running.workers_paused():
        batch = running.wait(running.submit([line]), lambda batch: batch.status != "validating")
        # Without validation's token ids, vLLM renders and counts the prompt itself.
        forget_ids = "UPDATE scheduling_request SET token_ids = NULL RETURNING input_tokens"
        [(counted,)] = running.query(forget_ids)
    batch = running.wait(batch)

    assert running.bodies(batch.output_file_id)["a"]["usage"]["prompt_tokens"] == counted > 0
    running.assert_billed_for_its_answers(batch)


def test_chats_from_token_ids_equal_those_of_vllms_own_handler(running):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
    choice = {"type": "function", "function": {"name": "visit"}}
    bodies = {
        "stop": {"stop": ["Paris", "Rome"]},
        "n": {"n": 2, "temperature": 1, "top_k": 1, "max_tokens": 4},
        "logprobs": {"logprobs": True, "top_logprobs": 2, "max_tokens": 4},
        "schema": {"response_format": schema},
        "tool": {"tools": [tool], "tool_choice": choice},
    }
    shared = {"messages": ask("What is the capital of France?"), "temperature": 0, "max_tokens": 40}
    lines = [chat_line(key, **shared | body) for key, body in bodies.items()]

    running.assert_token_ids_change_no_answer(lines, "textless_chat")


def test_completions_from_token_ids_equal_those_of_vllms_own_handler(running):
    shared = {"model": CPU_MODEL, "max_tokens": 3, "temperature": 0, "logprobs": 1}
    prompts = {"one": "France is", "two": ["France has", "1, 2,"]}
    lines = [
        json.dumps({"custom_id": key, "body": shared | {"prompt": prompt}}) + "\n"
        for key, prompt in prompts.items()
    ]

    endpoint = "/v1/completions"
    running.assert_token_ids_change_no_answer(lines, "textless_completions", endpoint=endpoint)


def test_plain_completions(running):
    body = {"model": CPU_MODEL, "prompt": ["1, 2, 3,", "A, B,"], "max_tokens": 2, "temperature": 0}
    line = json.dumps({"custom_id": "a", "body": body})
    batch = running.wait(running.submit([line], endpoint="/v1/completions"))

    completion = Completion.model_validate(running.bodies(batch.output_file_id)["a"])
    assert [choice.text[:2] for choice in completion.choices] == [" 4", " C"]
    running.assert_billed_for_its_answers(batch)


def test_responses(running):
    greedy = {"model": CPU_MODEL, "temperature": 0, "max_output_tokens": 60}
    turns = [
        {"role": "user", "content": [{"type": "input_text", "text": "Visit Rome."}]},
        {"type": "function_call", "call_id": "1", "name": "visit", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
    ]
    bodies = {
        "schema": {
            "instructions": "Answer in JSON.",
            "input": "Describe Paris.",
            "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}},
        },
        "tool": {
            "input": "Visit Rome.",
            "tools": [{"type": "function", "name": "visit", "parameters": CITY, "strict": True}],
            "tool_choice": {"type": "function", "name": "visit"},
        },
        "cut": {"input": turns, "max_output_tokens": 1, "top_logprobs": 2},
    }
    lines = [json.dumps({"custom_id": k, "body": greedy | v}) + "\n" for k, v in bodies.items()]
    batch = running.wait(running.submit(lines, endpoint="/v1/responses"))

    answers = running.bodies(batch.output_file_id)
    schema, tool, cut = (Response.model_validate(answers[key]) for key in bodies)
    assert json.loads(schema.output_text).keys() == {"city", "capital"}
    (call,) = tool.output
    assert (call.name, json.loads(call.arguments).keys()) == ("visit", {"city", "capital"})
    assert (schema.status, cut.incomplete_details.reason) == ("completed", "max_output_tokens")
    assert len(cut.output[0].content[0].logprobs[0].top_logprobs) == 2
    running.assert_billed_for_its_answers(batch)


def test_single_requests_of_each_kind_are_billed_once(running):
    stack, chat = running.stack, {"model": CPU_MODEL, "messages": ask("Hello"), "max_tokens": 8}
    sdk = openai.OpenAI(
        base_url=stack.base_url, api_key=stack.api_key, _strict_response_validation=True
    )

    def billed(call, rate):
        """`rate` is in micro-USD for an input token. An output token costs four times as much."""
        before = sdk.get("/wallet", cast_to=object)["available_micro_usd"]
        usage = call().to_dict()
        prompt = usage.get("prompt_tokens") or usage["input_tokens"]
        cost = rate * (prompt + 4 * (usage["total_tokens"] - prompt))
        wallet = sdk.get("/wallet", cast_to=object)
        assert abs(before - wallet["available_micro_usd"] - cost) < 1 < cost  # Within rounding.

    def streamed():
        options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
        *chunks, last = sdk.chat.completions.create(**chat, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return last.usage

    def in_background():
        options = {"background_options": {"completion_window": "8h"}}
        made = sdk.responses.create(
            model=CPU_MODEL, input="Hello", max_output_tokens=8, background=True, extra_body=options
        )
        *_, last = sdk.responses.retrieve(made.id, stream=True)
        assert sdk.responses.retrieve(made.id).output_text == last.response.output_text != ""
        return last.response.usage

    with sdk:
        billed(lambda: sdk.chat.completions.create(**chat).usage, 0.1)
        billed(streamed, 0.1)
        billed(lambda: sdk.chat.completions.create(**chat, service_tier="flex").usage, 0.05)
        billed(in_background, 0.075)
        (chunk,) = sdk.completions.create(model=CPU_MODEL, prompt="A", max_tokens=2, stream=True)
        assert chunk.choices[0].text


def test_hanging_up_aborts_the_request_in_the_engine(running):
    before = running.client.get("/wallet", cast_to=object)
    endless = {"messages": ask("Hello"), "max_tokens": 7000, "extra_body": {"ignore_eos": True}}
    impatient = running.client.with_options(timeout=4, max_retries=0)

    with pytest.raises(openai.APITimeoutError):
        impatient.chat.completions.create(model=CPU_MODEL, **endless)

    assert in_the_engine(running) == 1
    assert wait_until(lambda: in_the_engine(running) == 0, 20)
    assert running.client.get("/wallet", cast_to=object) == before


def test_the_order_of_requests_changes_no_answer(running):
    facts = {"Ada": "a red kite", "Bo": "two old boats"}
    lines = [
        chat_line(
            f"{name}-{limit}",
            messages=ask(f"{name} has {thing}. " * 22 + question),
            temperature=0,
            max_tokens=limit,
        )
        for limit, question in ((6, "Who is it?"), (10, "What is owned?"), (8, "Go on."))
        for name, thing in facts.items()
    ]

    def run(*, reordered):
        running.query(
            f"UPDATE scheduling_servedmodel SET reorders_requests = {reordered} RETURNING id"
        )
        running.query("UPDATE billing_tenant SET cache_salt = gen_random_uuid() RETURNING id")
        batch = running.wait(running.submit(lines))
        bodies = running.bodies(batch.output_file_id)
        texts = {key: body["choices"][0]["message"]["content"] for key, body in bodies.items()}
        return texts, batch.usage.input_tokens_details.cached_tokens

    (in_file_order, _), (by_prefix, cached) = run(reordered=False), run(reordered=True)

    assert by_prefix == in_file_order
    assert len(set(by_prefix.values())) > 2
    assert cached >= 4 * 128  # All but the first of each group found a block in the cache.


def test_requests_share_the_engine_and_a_cancel_aborts_them(running):
    endless = [chat_line(f"r{n}", max_tokens=7000, ignore_eos=True) for n in range(2 * SLOTS)]
    batch = running.submit(endless)
    assert wait_until(lambda: in_the_engine(running) == SLOTS, 120)

    running.client.batches.cancel(batch.id)
    batch = running.wait(batch)

    assert wait_until(lambda: in_the_engine(running) == 0, 20)
    assert (batch.status, batch.inferenceflow["cost_micro_usd"]) == ("cancelled", 0)
    assert batch.inferenceflow["errors_by_code"] == {"batch_cancelled": len(endless)}
