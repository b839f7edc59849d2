"""An embedding model on real vLLM, started with nothing but its name."""

import base64
import json

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from tests.system.running import running_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is playing a guitar.",
    "Someone strums a musical instrument.",
    "The central bank raised interest rates.",
]
HELLO_WORLD = [101, 7592, 2088, 102]  # With the two special tokens that text is given.


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("vllm"), MODEL) as running:
        yield running


def lines_of(bodies):
    return [
        json.dumps({"custom_id": key, "body": {"model": MODEL} | body}) + "\n"
        for key, body in bodies.items()
    ]


def test_embeddings_from_token_ids_equal_those_of_vllms_own_handler(running):
    lines = lines_of({"one": {"input": "France"}, "many": {"input": [*SENTENCES, "In France"]}})

    endpoint = "/v1/embeddings"
    running.assert_token_ids_change_no_answer(lines, "textless_embeddings", endpoint=endpoint)


def test_embeddings_rank_a_paraphrase_first_and_are_billed_for_their_input(running):
    bodies = {
        "sentences": {"input": SENTENCES},
        "text": {"input": "Hello world", "dimensions": 384},
        "tokens": {"input": HELLO_WORLD},
        "packed": {"input": [HELLO_WORLD], "encoding_format": "base64"},
        "full": {"input": "word " * 254},
        "too-long": {"input": "word " * 255},
        "shortened": {"input": "Hello", "dimensions": 64},
        "no-such-token": {"input": [101, 10**6]},
    }
    batch = running.wait(running.submit(lines_of(bodies), endpoint="/v1/embeddings"))
    answers, errors = map(running.bodies, (batch.output_file_id, batch.error_file_id))
    running.assert_billed_for_its_answers(batch)

    packed = np.frombuffer(base64.b64decode(answers.pop("packed")["data"][0]["embedding"]), "<f4")
    parsed = {key: CreateEmbeddingResponse.model_validate(body) for key, body in answers.items()}
    vectors = {key: np.array([d.embedding for d in each.data]) for key, each in parsed.items()}
    sentence, paraphrase, unrelated = vectors["sentences"]
    assert sentence @ paraphrase > sentence @ unrelated + 0.3
    assert vectors["text"][0] == pytest.approx(vectors["tokens"][0], abs=1e-4)
    assert vectors["text"][0] == pytest.approx(packed, abs=1e-4)

    assert [parsed[key].usage.prompt_tokens for key in ("text", "tokens", "full")] == [4, 4, 256]
    assert batch.usage.output_tokens == 0
    assert {key: body["error"]["code"] for key, body in errors.items()} == {
        "too-long": "context_length_exceeded",
        "shortened": None,
        "no-such-token": "invalid_parameter",
    }
    assert "dimensions" in errors["shortened"]["error"]["message"]


def test_a_call_that_waits_gets_its_vectors(running):
    answer = running.client.embeddings.create(model=MODEL, input=SENTENCES)

    assert [len(each.embedding) for each in answer.data] == [384] * 3
