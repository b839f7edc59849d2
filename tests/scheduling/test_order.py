"""The order in which one job's requests are leased. The tiny model has a token for each byte."""

import itertools
import json
import random
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.models import ServedModel
from scheduling.policy.prefixes import assign_by_prefix, prefix_key
from tests.factories import chat_line, make_customer
from tests.scheduling.harness import fresh


def questions(documents, each, *, preamble="", limit=lambda document, question: 10):
    pairs = list(itertools.product(range(documents), range(each)))
    random.Random(1).shuffle(pairs)
    return [
        chat_line(f"{d}-{q}", f"{preamble}{f'<{d}>' * 50} {f'[{q}]' * 30}", max_tokens=limit(d, q))
        for d, q in pairs
    ]


def document_of(request):
    text = json.loads(bytes(request.body))["messages"][0]["content"]
    return int(text.partition("<")[2].partition(">")[0])


def leased_in_order(harness, worker):
    harness.run(worker)
    return [request for lease in worker.leases for request in lease.requests]


def runs(values):
    return [value for value, _ in itertools.groupby(values)]


@pytest.mark.parametrize("preamble", ["", "Be brief. " * 30], ids=["bare", "shared preamble"])
def test_questions_about_one_document_run_together(harness, customer, preamble):
    worker = harness.start_worker()
    harness.submit(customer, questions(6, 5, preamble=preamble))

    assert sorted(runs(map(document_of, leased_in_order(harness, worker)))) == list(range(6))


def test_long_requests_go_first_and_take_their_group_along(harness, customer):
    worker = harness.start_worker()
    harness.submit(customer, questions(4, 3, limit=lambda d, q: 10 + 10 * d if q == 1 else 5))

    assert runs(map(document_of, leased_in_order(harness, worker))) == [3, 2, 1, 0]


@pytest.mark.parametrize("text", ["Hi", "Be brief. " * 30], ids=["short", "shared preamble"])
def test_requests_in_no_group_go_by_length_and_then_by_line(harness, customer, text):
    worker = harness.start_worker()
    limits = [5, 50, 5, 20, 50]
    harness.submit(
        customer, [chat_line(n, text, max_tokens=m, seed=n) for n, m in enumerate(limits)]
    )

    bodies = [json.loads(bytes(request.body)) for request in leased_in_order(harness, worker)]
    assert [body["seed"] for body in bodies] == [1, 4, 3, 0, 2]


def test_a_request_that_a_cap_cannot_pay_for_is_not_moved_ahead(harness, customer):
    lines = [chat_line("cheap", max_tokens=10), chat_line("dear", max_tokens=1000)]
    job = harness.submit(customer, lines, max_cost_micro_usd=50)

    harness.run(harness.start_worker())

    assert (fresh(job).answered_requests, fresh(job).stop) == (1, "max_cost_reached")


def test_a_model_can_keep_to_the_files_order(harness, customer):
    worker = harness.start_worker()
    ServedModel.objects.update(reorders_requests=False)
    lines = questions(4, 3, limit=lambda d, q: 5 + d)
    harness.submit(customer, lines)

    documents = [document_of(request) for request in leased_in_order(harness, worker)]
    assert documents == [int(line["custom_id"][0]) for line in lines]


def test_a_group_stays_on_one_worker_as_slots_come_free_one_by_one(harness, customer):
    workers = [harness.start_worker(name, slots=2) for name in ("w1", "w2")]
    harness.submit(customer, questions(8, 6))
    seen = defaultdict(set)

    for worker in workers * 24:
        harness.dispatch()
        request = worker.take()[0]
        seen[document_of(request)].add(worker.address.worker)
        worker.answer(request)
        worker.beat()

    assert len(seen) == 8
    assert sum(len(names) > 1 for names in seen.values()) <= 1  # The last is shared out.


def test_order_does_not_override_fairness_and_no_cache_is_shared(harness, customer):
    worker = harness.start_worker()
    jobs = [harness.submit(each, questions(1, 20)) for each in (customer, make_customer("other"))]

    harness.dispatch()
    worker.take()

    shares = [sum(len(e.requests) for e in worker.leases if e.job == j.public_id) for j in jobs]
    assert shares == [6, 6]
    assert len({lease.cache_salt for lease in worker.leases}) == 2


def test_a_key_stays_short_for_the_longest_context():
    assert len(prefix_key(range(2**20))) < 200


keys = st.lists(st.sampled_from([b"aa", b"bb", b"cc"]), max_size=3).map(b"".join)


@given(
    queue=st.lists(keys, max_size=30),
    rooms=st.dictionaries(st.integers(0, 3), st.integers(1, 10)),
    begun=st.lists(st.tuples(st.integers(0, 4), keys)),
)
def test_placing_fills_all_room_and_gives_no_request_twice(queue, rooms, begun):
    placed = assign_by_prefix(queue, rooms, begun)

    positions = [position for taken in placed.values() for position in taken]
    assert len(positions) == len(set(positions)) == min(len(queue), sum(rooms.values()))
    assert all(len(placed[worker]) <= room for worker, room in rooms.items())
