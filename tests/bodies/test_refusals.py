"""What an engine would refuse is refused at validation, and by name."""

import pytest

from scheduling.prompts.errors import RequestError
from tests.bodies.samples import INTEGER, TEXT, TOOLS, WEIGH, json_format, measure, stored
from tests.factories import CHAT, make_embedding_model, make_model
from workers.engines import COMPLETIONS, EMBEDDINGS, RESPONSES

CHOICE = {"structured_outputs": {"choice": ["a"]}}
ANY_ENDPOINT = [
    ({"top_p": 0}, "top_p"),
    ({"stop": ""}, "stop"),
    ({"stop": ["a", ""]}, "stop[1]"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"min_tokens": 513}, "min_tokens"),
    ({"logit_bias": {"256": 1}}, "logit_bias"),
    ({"logit_bias": {"yes": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"stop_token_ids": [256]}, "stop_token_ids"),
    ({"stop_token_ids": [1] * 101}, "stop_token_ids"),
    ({"allowed_token_ids": [1, 256]}, "allowed_token_ids"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"allowed_token_ids": [1] * 1025}, "allowed_token_ids"),
    ({"allowed_token_ids": [1]} | CHOICE, "allowed_token_ids"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"truncate_prompt_tokens": 2049}, "truncate_prompt_tokens"),
    ({"structured_outputs": {}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
    ({"structured_outputs": {"choice": ["a" * 2**18]}}, "structured_outputs"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    ({"structured_outputs": {"json": '{"$ref": "other.json"}'}}, "structured_outputs.json"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ({"guided_regex": "a"} | CHOICE, "guided_regex"),
    *(({"guided_regex": each}, "guided_regex") for each in ("(", "(?=a)a", r"\ba", "{a}")),
    *(({"guided_regex": each}, "guided_regex") for each in ("", "[[\0]", "a" * 2**16)),
    *(
        ({"guided_grammar": each}, "guided_grammar")
        for each in (" ", 'start ::= "a"', "root ::= other", 'root ::= ("a"')
    ),
    ({"extra_body": "seed=1"}, "extra_body"),
    ({"given_schema": {}}, "given_schema"),
    *(
        (spelt, name)
        for name in ("cache_salt", "kv_transfer_params", "priority", "vllm_xargs", "prompt_embeds")
        for spelt in ({name: "x"}, {"extra_body": {name: "x"}})
    ),
]
CHAT_ONLY = [
    ({"n": 2, "temperature": 0}, "n"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"prompt_logprobs": -1}, "prompt_logprobs"),
    ({"reasoning_effort": "some"}, "reasoning_effort"),
    ({"modalities": ["text", "audio"]}, "modalities"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": TOOLS[1], "tools": TOOLS[:1]}, "tool_choice"),
    ({"tool_choice": {"type": "function"}, "tools": TOOLS}, "tool_choice.function"),
    ({"function_call": {"name": "ship"}, "functions": [WEIGH]}, "function_call"),
    ({"function_call": {"name": "ship"}}, "function_call"),
    ({"functions": [WEIGH], "tools": TOOLS}, "functions"),
    ({"tool_schemas": [{}]}, "tool_schemas"),
    ({"tools": TOOLS, "tool_choice": "required"} | CHOICE, "structured_outputs.choice"),
    ({"response_format": {"type": "json_object"}} | CHOICE, "structured_outputs.choice"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
]


@pytest.mark.parametrize("endpoint", [CHAT, COMPLETIONS, RESPONSES])
def test_a_bad_parameter_is_named(model, endpoint):
    for fields, param in ANY_ENDPOINT + (CHAT_ONLY if endpoint == CHAT else []):
        rejection = measure(model, endpoint, **fields)
        assert isinstance(rejection, RequestError), fields
        assert (rejection.param, param in str(rejection)) == (param, True), rejection


def test_token_ids_end_with_the_vocabulary_and_its_added_tokens(register, tmp_path):
    model, encoder = register("unknown"), make_embedding_model(tmp_path / "encoder")
    lists = {"stop_token_ids": [256], "allowed_token_ids": [256], "logit_bias": {"256": 1}}

    assert stored(model, COMPLETIONS, prompt=[256], **lists).items() >= lists.items()
    assert measure(model, COMPLETIONS, prompt=[[1], [257]]).param == "prompt"
    assert measure(encoder, EMBEDDINGS, input=[256]).param == "input"


def test_an_answer_that_could_not_be_delivered_is_refused(db):
    model, scored = make_model(context_length=32_768), {"logprobs": True, "top_logprobs": 20}
    long_text = "x" * 20_000
    for endpoint, fields, param in [
        (CHAT, scored | {"n": 8, "max_tokens": 4000}, "top_logprobs"),
        (COMPLETIONS, {"logprobs": 20, "n": 64, "max_tokens": 1000}, "logprobs"),
        (COMPLETIONS, {"prompt": long_text, "prompt_logprobs": 20}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": long_text, "echo": True, "logprobs": 20}, "logprobs"),
    ]:
        rejection = measure(model, endpoint, **fields)
        assert (rejection.param, rejection.code) == (param, "result_too_large")

    assert stored(model, **scored)["max_tokens"] == model.default_output_limit
    assert 1000 < stored(model, **scored, n=8)["max_tokens"] < model.default_output_limit


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "text"}, "type"),
        ({"type": "object", "required": "a"}, "required"),
        ({"type": "object", "properties": {"a": "string"}}, "properties"),
        ({"enum": []}, "enum"),
        ({"$ref": "#/$defs/Missing"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        ({"$dynamicRef": "#a"}, "$dynamicRef"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "minimum"),
        (TEXT | {"minLength": 3, "maxLength": 2}, "minLength"),
        (TEXT | {"pattern": r"(a)\1"}, "pattern"),
        (TEXT | {"pattern": r"\p{L}"}, "pattern"),
        (TEXT | {"pattern": "^((.{1,200}){1,200}){1,200}$"}, "pattern"),
        ({"patternProperties": {"^a": TEXT, "^b": TEXT}}, "patternProperties"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "allOf"),
        ({"prefixItems": [TEXT | {"maxLength": n} for n in range(200, 300)]}, "maxLength"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(model, schema, keyword):
    tool = {"function": {"name": "f", "parameters": schema, "strict": True}}
    for fields, param in [
        ({"response_format": json_format(schema)}, "response_format"),
        ({"tools": [tool], "tool_choice": "required"}, "tools[0]"),
    ]:
        rejection = measure(model, **fields)
        assert (rejection.param, f"`{keyword}`" in str(rejection)) == (param, True), rejection


MANY = list(range(5000))


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": MANY, "anyOf": [{}] * 3000},
        {"enum": MANY, "anyOf": [{}] * 30},
        {"properties": {"a": {"title": "t" * 50_000}}, "anyOf": [{"required": ["a"]}] * 3000},
        {"allOf": [{"$ref": "#/a"}, {"$ref": "#/b"}] * 3000}
        | {"a": {"enum": MANY}, "b": {"enum": MANY[::-1]}},
        {"pattern": f"(?#{'a' * 30_000})", "anyOf": [{"maxLength": n} for n in range(400, 420)]},
    ],
)
def test_a_small_schema_cannot_multiply_into_a_large_one(model, schema):
    rejection = measure(model, response_format=json_format(schema))

    assert (rejection.param, "too many" in str(rejection)) == ("response_format", True)


def test_a_large_definition_may_be_referred_to_many_times(model):
    fields = {f"f{n}": {"$ref": "#/$defs/Code"} for n in range(1000)}
    schema = {"type": "object", "properties": fields, "$defs": {"Code": {"enum": MANY}}}

    assert stored(model, response_format=json_format(schema))["response_format"] == json_format(
        schema
    )


def test_what_a_models_renderer_would_ignore_is_refused(register):
    model = register("gpt-oss")

    for name, value in [("continue_final_message", True), ("truncate_prompt_tokens", 9)]:
        assert measure(model, **{name: value}).param == name
