"""Stored bodies, checked against what vLLM's renderer and xgrammar really make of them."""

import dataclasses
import functools
import json
import random
import re

import jsonschema
import pytest

from scheduling.prompts import patterns
from tests.bodies.samples import PLAIN_SCHEMAS, TEXT, Enforced, Loose, json_format, measure, stored
from tests.factories import CHAT
from tests.families.stand_ins import STAND_INS
from workers.engines import COMPLETIONS

pytestmark = pytest.mark.vllm

CHARACTERS = [*map(chr, range(32, 127)), "\t", "\n", "é", "😀"]


@functools.cache
def compiler():
    import xgrammar

    tokens = [*CHARACTERS, "<eos>"]
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo(tokens, stop_token_ids=[len(tokens) - 1])
    )


def compiled(schema):
    return compiler().compile_json_schema(schema, any_whitespace=False, separators=(",", ":"))


def grammar_of(model, schema):
    from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

    body = stored(model, response_format=json_format(schema))
    rewritten = body["response_format"]["json_schema"]["schema"]
    assert not has_xgrammar_unsupported_json_features(rewritten)
    return compiled(json.dumps(rewritten))


def accepts(grammar, text):
    import xgrammar

    matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
    return matcher.accept_string(text) and matcher.is_terminated()


def accepts_value(grammar, value):
    """This xgrammar wants a space after some commas."""
    spellings = (json.dumps(value, ensure_ascii=False, separators=(c, ":")) for c in (",", ", "))
    return any(accepts(grammar, text) for text in spellings)


def random_answers(grammar, count):
    """What a model that writes at random would give."""
    import xgrammar

    draw = random.Random(0)
    for _ in range(count):
        matcher, text = xgrammar.GrammarMatcher(grammar), ""
        while not matcher.accept_token(len(CHARACTERS)):
            options = [*draw.sample(CHARACTERS, len(CHARACTERS))]
            options = draw.sample('"]}@,\\', 2) + options
            text += next(each for each in options if matcher.accept_string(each))
        yield text


def test_whatever_the_grammar_allows_fits_a_pydantic_schema(model):
    for text in random_answers(grammar_of(model, Enforced.model_json_schema()), 30):
        Enforced.model_validate_json(text)


def test_a_schema_with_keywords_that_are_not_enforced_still_runs(model):
    for text in random_answers(grammar_of(model, Loose.model_json_schema()), 5):
        assert json.loads(text).keys() == Loose.model_fields.keys()


@pytest.mark.parametrize("name", PLAIN_SCHEMAS)
def test_a_plain_schema_allows_what_fits_and_nothing_else(model, name):
    schema, fitting = PLAIN_SCHEMAS[name]
    grammar = grammar_of(model, schema)

    assert accepts_value(grammar, fitting)
    for text in random_answers(grammar, 20):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("pattern", "shortest", "longest"),
    [
        (patterns.ANY_TEXT, 2, 3),
        ("ab", 0, None),
        ("^a", 0, 3),
        ("^a|b$", 0, None),
        ("(^a$|^b$)", 0, None),
        ("(^|,)a(,|$)", 0, None),
        ("^.{1,2}$", 0, None),
        ("^[^a]*$", 0, 2),
        (r'^[\\"]\s?$', 0, None),
        (r"(?i)^a\W+$", 3, None),
        (r"^(a\n?){1,2}$", 0, None),
        (r"^[é-ü😀\]-]{,2}$", 0, None),
    ],
)
def test_a_pattern_and_lengths_allow_just_the_strings_that_json_schema_does(
    pattern, shortest, longest
):
    written = patterns.for_json_text(pattern, shortest, longest)
    grammar, draw = compiled(json.dumps(TEXT | {"pattern": written})), random.Random(0)
    expression, verdicts = re.compile(pattern.replace("$", r"\Z"), re.ASCII), set()

    for _ in range(400):
        text = "".join(draw.choices('aaabbA"\\\n é😀,]-', k=draw.randint(0, 4)))
        fits = bool(expression.search(text)) and shortest <= len(text) <= (longest or 4)
        assert accepts_value(grammar, text) == fits, text
        verdicts.add(fits)
    assert verdicts == {True, False}


def test_a_length_is_enforced_up_to_its_limit_and_beyond_it_forbids_nothing(model):
    longest = patterns.MAX_COUNT
    at, beyond = (grammar_of(model, TEXT | {"maxLength": n}) for n in (longest, longest + 1))

    assert [accepts_value(at, "\n" * n) for n in (longest, longest + 1)] == [True, False]
    assert accepts_value(beyond, 'Two "lines"\nof text.')


@pytest.mark.parametrize(
    ("keywords", "fitting", "other"),
    [
        ({"pattern": "^[a-z ]{1,129}$"}, 129, 130),
        ({"pattern": "^[a-z ]{500,}$"}, 500, 499),
        ({"pattern": "^[a-z ]+$", "maxLength": 200}, 200, 201),
    ],
)
def test_a_large_count_of_plain_characters_compiles(model, keywords, fitting, other):
    grammar = grammar_of(model, TEXT | keywords)

    assert [accepts_value(grammar, "a" * n) for n in (fitting, other)] == [True, False]


def test_many_fields_may_have_the_same_length(model):
    kinds = ["string", ["string", "null"]] * 40
    fields = {f"f{n}": {"type": kind, "maxLength": 255} for n, kind in enumerate(kinds)}
    grammar = grammar_of(model, {"type": "object", "properties": fields})

    assert accepts_value(grammar, {"f78": '"' * 255, "f79": None})
    assert not accepts_value(grammar, {"f78": "a" * 256})
    assert not accepts_value(grammar, {"f78": None})


NOTE = {"type": "object", "properties": {"note": TEXT | {"maxLength": 3}}, "required": ["note"]}


def forced(**function):
    tool = {"type": "function", "function": {"name": "jot", "parameters": NOTE, **function}}
    return {"tools": [tool], "tool_choice": tool}


@pytest.mark.parametrize("strict", [True, False])
def test_a_calls_arguments_cannot_be_padded(serve, strict):
    served = serve("qwen3-instruct")
    served.ask("", **forced(strict=strict))
    grammar = compiler().compile_structural_tag(
        served.core.sampling.structured_outputs.structural_tag
    )

    def allows(arguments):
        return accepts(
            grammar, f'<tool_call>{{"name": "jot", "arguments": {arguments}}}</tool_call>'
        )

    assert allows('{"note": "a\\n"}')
    assert not allows('{  "note": "a"}')
    assert allows('{"note": "abcd"}') is not strict
    assert served.core.prompt_ids == served.measured.prompts[0]
    assert '"maxLength": 3' in served.core.renderer.tokenizer.decode(served.core.prompt_ids)


@pytest.mark.parametrize("name", ["unknown", "llama3", "llama4", "mistral", "glm", "gpt-oss"])
def test_each_kind_of_parser_takes_a_pydantic_schema_for_a_forced_call(serve, name):
    served = serve(name)
    fields = forced(parameters=Loose.model_json_schema(), strict=True)

    for choice in (fields["tool_choice"], "required"):
        served.ask("", tools=fields["tools"], tool_choice=choice)  # vLLM checks the constraint.
        tag = getattr(served.core.sampling.structured_outputs, "structural_tag", None)
        assert '"max_whitespace_cnt": null' not in (tag or "")


def test_vllm_takes_the_regexes_and_grammars_that_validation_does(serve):
    served = serve("unknown")
    for wanted in [
        {"choice": ['a"', "b\n"]},
        {"regex": r"^(?:\d{2,}|[(?={]|\{\\b)+?(?<end>x)$"},
        {"grammar": 'root ::= item ("," item){0,2} # Or ) more.\nitem ::= [a-z"(]+ | "\\""'},
        {"grammar": 'start: "a" | WORD\nWORD: /[a-z]+/'},
    ]:
        served.ask("a", structured_outputs=wanted)
        assert served.core.sampling.structured_outputs


def with_special_tokens(stand_in, tmp_path):
    """The same, but its tokenizer puts one token before a text and two after it."""
    definition = json.loads((stand_in.write(tmp_path / "plain") / "tokenizer.json").read_text())
    mark, text = (
        {"SpecialToken": {"id": "<eos>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [mark, text, mark, mark],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<eos>": {"id": "<eos>", "ids": [256], "tokens": ["<eos>"]}},
    }
    return dataclasses.replace(stand_in, files={"tokenizer.json": definition})


def test_truncation_keeps_the_ids_that_vllm_keeps(serve, tmp_path):
    served = serve(with_special_tokens(STAND_INS["unknown"], tmp_path), context_length=100)
    text = "0123456789" * 500
    for endpoint, fields, count in [
        (CHAT, {"messages": [{"role": "user", "content": text}], "truncate_prompt_tokens": 30}, 30),
        (COMPLETIONS, {"prompt": text, "truncate_prompt_tokens": 7}, 7),
        (COMPLETIONS, {"prompt": "abc", "truncate_prompt_tokens": 7}, 6),
        (COMPLETIONS, {"prompt": list(range(200)), "truncate_prompt_tokens": -1}, 90),
    ]:
        measured = measure(served.revision.served_model, endpoint, max_tokens=10, **fields)

        served.run("a", measured.body, endpoint)

        assert measured.prompts == [served.core.prompt_ids]
        assert (measured.worst.input, served.core.sampling.max_tokens) == (count, 10)
