"""Bodies as OpenAI's SDK and other tools write them."""

import json

import msgspec
import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from scheduling.prompts.errors import RequestError
from tests.bodies.samples import TOOLS, WEIGH, json_format, measure, stored
from tests.factories import CHAT, chat_line, make_embedding_model
from tests.scheduling.harness import fresh, lines_of
from workers.engines import COMPLETIONS, EMBEDDINGS, RESPONSES

SDK_TYPES = {
    CHAT: chat_create_params.CompletionCreateParamsStreaming,
    COMPLETIONS: completion_create_params.CompletionCreateParamsStreaming,
    RESPONSES: response_create_params.ResponseCreateParamsStreaming,
    EMBEDDINGS: embedding_create_params.EmbeddingCreateParams,
}
# For each of the SDK's fields, a value that asks for something.
RUN = {
    "messages": [{"role": "user", "content": "Other"}],
    **dict.fromkeys(("input", "instructions", "stop"), "Other"),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "temperature", "top_p"), 0.5),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_tokens"), 2),
    **dict.fromkeys(("dimensions", "n", "seed", "top_logprobs"), 2),
    "echo": True,
    "encoding_format": "base64",
    "function_call": "none",
    "functions": [WEIGH],
    "include": ["message.output_text.logprobs"],
    "logit_bias": {"7": 1},
    "logprobs": 1,
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low"},
    "reasoning_effort": "low",
    "response_format": {"type": "json_object"},
    "text": {"format": {"type": "json_object"}},
    "tool_choice": "required",
    "tools": TOOLS,
}
DROPPED = {
    **dict.fromkeys(("prompt_cache_key", "safety_identifier", "user"), "x"),
    **dict.fromkeys(("store", "stream"), True),
    **dict.fromkeys(("access_programs", "background_options", "image"), "x"),
    **dict.fromkeys(("prompt_cache_options", "storage_routing", "stream_options"), "x"),
    "max_tool_calls": 1,
    "metadata": {"row": "1"},
    "modalities": ["text"],
    "prediction": {"type": "content", "content": "Yes"},
    "prompt_cache_retention": "24h",
    "service_tier": "flex",
    "truncation": "auto",
    "verbosity": "low",
}
REFUSED = {
    "audio": {"voice": "alloy", "format": "wav"},
    "background": True,
    "best_of": 3,
    "context_management": [{"type": "compaction"}],
    "conversation": "conv_1",
    "moderation": {"model": "m"},
    "previous_response_id": "resp_1",
    "prompt": {"id": "pmpt_1"},
    "suffix": "The end.",
    "web_search_options": {},
}
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
RUN_ONLY_ON = {
    COMPLETIONS: {"prompt": "Other"},
    RESPONSES: {"metadata": {"row": "1"}, "tools": FLAT_TOOLS},
}
NEEDS = {
    (CHAT, "function_call"): {"functions": [WEIGH]},
    (CHAT, "tool_choice"): {"tools": TOOLS},
    (CHAT, "top_logprobs"): {"logprobs": True},
    (RESPONSES, "tool_choice"): {"tools": FLAT_TOOLS},
}


@pytest.fixture
def model(register):
    """One that can choose a tool."""
    return register("qwen3-instruct", name="tiny")


@pytest.mark.parametrize("endpoint", SDK_TYPES)
def test_each_of_the_sdks_fields_is_run_dropped_or_refused_on_purpose(model, tmp_path, endpoint):
    if endpoint == EMBEDDINGS:
        model = make_embedding_model(tmp_path / "encoder")
    run = RUN | RUN_ONLY_ON.get(endpoint, {})
    for name in SDK_TYPES[endpoint].__annotations__.keys() - {"model"}:
        beside = NEEDS.get((endpoint, name), {})
        without = stored(model, endpoint, **beside)
        if name in run:
            assert stored(model, endpoint, **beside, **{name: run[name]}) != without, name
        elif name in DROPPED:
            assert stored(model, endpoint, **{name: DROPPED[name]}) == without, name
        else:
            assert name in REFUSED, f"The SDK has a new field, {name}: decide what it does here."
            rejection = measure(model, endpoint, **{name: REFUSED[name]})
            assert (rejection.param, rejection.code) == (name, "unsupported_parameter")


def allowed(mode, name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def after(*messages):
    return {"messages": [*messages, {"role": "user", "content": "Why?"}]}


def said(**fields):
    return after({"role": "assistant", **fields})


CALL = {"name": "weigh", "arguments": "{}"}
SAME = [
    ({"tool_choice": "auto"}, {}),
    ({"tool_choice": "auto", "tools": [], "functions": [], "function_call": "auto"}, {}),
    ({"tools": TOOLS, "functions": None}, {"tools": TOOLS}),
    ({"extra_body": {"top_k": 3, "seed": 1}, "seed": 2}, {"top_k": 3, "seed": 1}),
    ({"extra_body": {"guided_choice": ["a"]}}, {"structured_outputs": {"choice": ["a"]}}),
    (
        {"guided_regex": "a+", "guided_decoding_backend": "outlines"},
        {"structured_outputs": {"regex": "a+"}},
    ),
    ({"guided_grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
    (
        {"structured_outputs": {"regex": "a+", "json_object": None, "structural_tag": None}},
        {"guided_regex": "a+"},
    ),
    ({"guided_json": '{"type": "null"}'}, {"response_format": json_format({"type": "null"})}),
    ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
    (
        {"tools": TOOLS, "tool_choice": allowed("required", "ship")},
        {"tools": TOOLS[1:], "tool_choice": "required"},
    ),
    (said(content=None, refusal="I won't."), said(content="I won't.")),
    (said(content=[{"type": "refusal", "refusal": "I won't."}]), said(content="I won't.")),
    (
        after(
            {"role": "assistant", "content": None, "function_call": CALL},
            {"role": "function", "name": "weigh", "content": "3"},
        ),
        after(
            {"role": "assistant", "tool_calls": [{"id": "call00000", "function": CALL}]},
            {"role": "tool", "name": "weigh", "tool_call_id": "call00000", "content": "3"},
        ),
    ),
]


def test_another_spelling_is_counted_and_run_as_the_usual_one(model):
    for other, usual in SAME:
        result = measure(model, **other)
        assert not isinstance(result, RequestError), (other, result)
        assert result == measure(model, **usual), other


def test_responses_take_a_refusal_and_allowed_tools(model):
    def replayed(part):
        return [{"role": "assistant", "content": [part]}]

    choice = {"type": "allowed_tools", "mode": "auto", "tools": FLAT_TOOLS[1:]}
    other = {"input": replayed({"type": "refusal", "refusal": "No."}), "tools": FLAT_TOOLS}
    usual = {"input": replayed({"type": "output_text", "text": "No."}), "tools": FLAT_TOOLS[1:]}

    assert stored(model, RESPONSES, **other, tool_choice=choice) == stored(
        model, RESPONSES, **usual, tool_choice="auto"
    )


def test_functions_are_answered_in_the_older_shape_by_a_worker_that_knows_only_tools(
    harness, customer
):
    lines = [
        chat_line("old", functions=[WEIGH], function_call={"name": "weigh"}),
        chat_line("new", tools=TOOLS[:1], tool_choice="required"),
        chat_line("odd", functions=[WEIGH]),
    ]
    calls = [{"id": "1", "type": "function", "function": CALL}]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    choices = [{"index": 0, "message": message, "finish_reason": "tool_calls"}]
    answer = {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": choices,
    }
    job, worker = harness.submit(customer, lines), harness.start_worker()

    for request in worker.take():
        body = json.loads(bytes(request.body))
        assert (body["tools"], "functions" in body) == (TOOLS[:1], False)
        sent = answer if "tool_choice" in body else {"choices": 7}
        worker.answer(request, body=msgspec.Raw(json.dumps(sent)))
    harness.run(worker)

    old, new, odd = (line["response"]["body"] for line in lines_of(fresh(job).output_file))
    (choice,) = ChatCompletion.model_validate(old).choices
    assert (choice.message.function_call.model_dump(), choice.message.tool_calls) == (CALL, None)
    assert (choice.finish_reason, new, odd) == ("function_call", answer, {"choices": 7})
