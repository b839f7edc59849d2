import asyncio
import statistics
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.workers.control_plane import MODEL, chat, lasting, make_lease
from workers.engines import CHAT, COMPLETIONS, EMBEDDINGS, RejectedError
from workers.engines.simulated import SimulatedEngine


def answer_all(bodies, *, endpoint=CHAT, first_id=1, context_length=MODEL.context_length):
    async def run():
        engine = SimulatedEngine()
        await engine.load(replace(MODEL, context_length=context_length))
        lease = make_lease(dict(enumerate(bodies, first_id)), endpoint=endpoint)
        return [await engine.answer(lease, request) for request in lease.requests]

    return asyncio.run(run())


@given(text=st.text(), limit=st.integers(1, 1000), n=st.integers(1, 4))
def test_chat_answer_has_openais_shape_and_is_billed_by_its_words(text, limit, n):
    ((body, usage),) = answer_all([chat(text, max_tokens=limit, n=n)])

    completion = ChatCompletion.model_validate(body, strict=True)
    lengths = [len(choice.message.content.split()) for choice in completion.choices]
    assert (completion.model, completion.system_fingerprint) == ("tiny", "simulated")
    assert len(lengths) == n
    assert all(1 <= length <= min(limit, 256) for length in lengths)
    assert usage.output_tokens == completion.usage.completion_tokens == sum(lengths)
    assert usage.input_tokens == completion.usage.prompt_tokens == 5


def test_answer_depends_on_the_prompt_alone():
    ((first, _), (other, _)) = answer_all([chat("a", max_tokens=200), chat("b", max_tokens=200)])
    ((again, _),) = answer_all([chat("a", max_tokens=200, seed=4, temperature=2)], first_id=9)

    assert first["choices"] == again["choices"] != other["choices"]


@pytest.mark.parametrize(("limit", "longest"), [(20, 20), (4000, 256)])
def test_lengths_are_uniform(limit, longest):
    answers = answer_all([chat(str(number), max_tokens=limit) for number in range(3000)])

    lengths = [usage.output_tokens for _, usage in answers]
    assert set(lengths) == set(range(1, longest + 1))
    assert statistics.mean(lengths) == pytest.approx((longest + 1) / 2, rel=0.05)


@pytest.mark.parametrize("fixed", [{"ignore_eos": True}, {"min_tokens": 500}])
def test_length_can_be_fixed(fixed):
    ((body, usage),) = answer_all([chat(max_tokens=500, **fixed)])

    assert (usage.output_tokens, body["choices"][0]["finish_reason"]) == (500, "length")


@pytest.mark.parametrize(
    ("prompt", "prompts"), [("a", 1), (["a", "b", "c"], 3), ([1, 2, 3], 1), ([[1], [2]], 2)]
)
def test_completion_has_n_choices_for_each_prompt(prompt, prompts):
    ((body, _),) = answer_all([{"prompt": prompt, "max_tokens": 5, "n": 2}], endpoint=COMPLETIONS)

    choices = Completion.model_validate(body, strict=True).choices
    assert [choice.index for choice in choices] == list(range(2 * prompts))


@pytest.mark.parametrize("body", [chat(n=0), chat(max_tokens="many"), {"max_tokens": 1}])
def test_bad_request_is_rejected(body):
    with pytest.raises(RejectedError):
        answer_all([body])


def test_context_length_cuts_the_answer_and_refuses_a_prompt_that_fills_it():
    ((_, usage),) = answer_all([lasting(100)], context_length=8)

    assert usage.input_tokens + usage.output_tokens == 8
    with pytest.raises(RejectedError, match="fills the context"):
        answer_all([chat()], context_length=5)


class SkippingLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self._selector.select = self._skip

    def time(self):
        return self.now

    def _skip(self, timeout):
        self.now += timeout + 1e-9
        return []


def tokens_a_second(in_flight):
    async def run():
        engine = SimulatedEngine(speed=1000)
        await engine.load(MODEL)
        lease = make_lease(dict.fromkeys(range(in_flight), lasting(100)))
        await asyncio.gather(*(engine.answer(lease, request) for request in lease.requests))
        return 100 * in_flight / asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        return runner.run(run())


def test_speed_rises_with_the_requests_in_flight_up_to_32():
    one, sixteen, full, crowded = map(tokens_a_second, [1, 16, 32, 100])

    assert one < sixteen < 900
    assert [full, crowded] == pytest.approx([1000, 1000])


def test_the_inputs_of_one_embedding_request_run_side_by_side():
    async def run():
        engine = SimulatedEngine(speed=1000)
        await engine.load(replace(MODEL, embedding_size=4))
        lease = make_lease({1: {"input": ["cat"] * 40}}, endpoint=EMBEDDINGS)
        await engine.answer(lease, replace(lease.requests[0], input_tokens=4000))
        return asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        assert runner.run(run()) == pytest.approx(4)


def test_worker_loads_no_torch_or_vllm_until_it_needs_them():
    code = "import sys, workers.cli; print({'torch', 'vllm'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
