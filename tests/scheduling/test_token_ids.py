"""Token ids from validation to the worker. The tiny model has a token for each byte."""

import json

from hypothesis import given
from hypothesis import strategies as st

from scheduling.intake.token_counter import TokenCounter
from scheduling.models import PromptPrefix, Request
from scheduling.policy.prefixes import find_shared_prefixes
from tests.factories import CHAT, chat_line
from workers import messages
from workers.messages import Feature

INSTRUCTION = "Be brief. " * 100


def leased(worker):
    worker.take()
    return [(lease, request) for lease in worker.leases for request in lease.requests]


def test_a_worker_gets_the_counted_ids_and_a_shared_prefix_once(harness, model, customer):
    texts = [f"{INSTRUCTION}{n}?" for n in range(8)] + ["Unrelated"]
    harness.submit(customer, [chat_line(n, text, seed=n) for n, text in enumerate(texts)])
    worker = harness.start_worker(slots=64, features=[Feature.TOKEN_IDS, Feature.TEXTLESS_CHAT])

    sent = {json.loads(bytes(r.body))["seed"]: lease.prompts_of(r) for lease, r in leased(worker)}
    bodies = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    counted = TokenCounter(model.current_revision, CHAT).measure(bodies)
    assert sent == {n: list(each.prompts) for n, each in enumerate(counted)}
    (lease,) = worker.leases
    assert len(messages.encode(lease)) < 3 * len(INSTRUCTION)
    stored = [
        *Request.objects.values_list("token_ids"),
        *PromptPrefix.objects.values_list("token_ids"),
    ]
    assert sum(len(ids) for (ids,) in stored) < 2 * len(INSTRUCTION)


def test_the_text_is_sent_until_the_worker_says_that_it_can_do_without(harness, customer):
    harness.submit(customer, 1)
    ((lease, request),) = leased(harness.start_worker(features=[Feature.TOKEN_IDS]))

    assert lease.prompts_of(request)
    assert "messages" in json.loads(bytes(request.body))


def test_the_text_is_kept_for_parsers_that_read_it(harness, customer):
    tool = {"type": "function", "function": {"name": "track"}}
    harness.submit(customer, [chat_line("a", tools=[tool], tool_choice=tool)])
    worker = harness.start_worker(features=[Feature.TOKEN_IDS, Feature.TEXTLESS_CHAT])

    ((_, request),) = leased(worker)
    assert "messages" in json.loads(bytes(request.body))


runs = st.lists(st.sampled_from([[0] * 40, [1] * 20, [2**31 - 1], [256]]), min_size=1, max_size=5)


@given(st.lists(runs.map(lambda parts: [n for part in parts for n in part]), max_size=12))
def test_every_prompt_starts_with_the_prefix_that_it_uses(prompts):
    prefixes, uses = find_shared_prefixes(prompts)

    for prompt, (index, length) in zip(prompts, uses, strict=True):
        assert not length or prefixes[index][:length] + prompt[length:] == prompt
