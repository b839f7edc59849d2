"""A worker trusts the control plane's token ids only where its engine makes the same."""

import asyncio

import pytest

from workers.engines import CHAT, COMPLETIONS
from workers.engines.vllm.token_ids import TokenIdCheck
from workers.messages import Feature

PLAIN = {"messages": [{"role": "user", "content": "Hello"}]}


def ask(requests, *, engine_ids):
    rendered = []

    async def render(endpoint, fields):
        rendered.append(fields)
        await asyncio.sleep(0)
        return engine_ids

    async def run():
        check = TokenIdCheck(render)
        allowed = await asyncio.gather(*(check.allows(*each, [[1, 2]]) for each in requests))
        return allowed, check.features, len(rendered)

    return asyncio.run(run())


def test_one_successful_check_covers_all_requests_of_its_kind():
    assert ask([(CHAT, PLAIN)] * 3, engine_ids=[[1, 2]]) == ([True] * 3, [Feature.TEXTLESS_CHAT], 1)


def test_an_empty_prompt_is_checked_like_any_text():
    assert ask([(COMPLETIONS, {"prompt": ""})], engine_ids=[[1, 2]])[0] == [True]


def test_an_engine_that_tokenises_differently_uses_the_text():
    assert ask([(CHAT, PLAIN)] * 3, engine_ids=[[0, 1, 2]]) == ([False] * 3, [], 1)


@pytest.mark.parametrize("fields", [{"prompt": [1, 2]}, {"prompt": "Hi", "echo": True}])
def test_a_customers_own_ids_and_an_echo_prove_nothing(fields):
    assert ask([(COMPLETIONS, fields)], engine_ids=[[1, 2]]) == ([False], [], 0)
