import asyncio
import json

from tests.workers.control_plane import chat, make_lease
from workers import messages
from workers.engines import RejectedError
from workers.messages import Priority, Usage
from workers.slots import Slots


class SlotsHarness:
    """Slots around an engine whose requests end when the test says."""

    def __init__(self, limit):
        self.running = {}
        self.results = []
        self.ended_leases = 0
        self.slots = Slots(self, limit=limit, report=self._report, on_change=lambda: None)

    async def answer(self, lease, request):
        self.running[request.id] = asyncio.get_running_loop().create_future()
        try:
            return await self.running[request.id], Usage(1, 1)
        finally:
            del self.running[request.id]

    def room(self):
        return 1000

    def is_dead(self):
        return False

    async def take(self, *ids, priority=Priority.NORMAL):
        self.slots.take(make_lease(dict.fromkeys(ids, chat()), priority=priority), self._end_lease)
        await settle()

    async def finish(self, request_id, outcome=None):
        future = self.running[request_id]
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
        await settle()

    def _end_lease(self):
        self.ended_leases += 1

    def _report(self, data):
        self.results.append(messages.decode_report(data))


def run_scenario(scenario, *, limit):
    async def run():
        harness = SlotsHarness(limit)
        try:
            return await scenario(harness)
        finally:
            harness.slots.freeze()

    return asyncio.run(run())


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_each_request_is_reported_as_it_ends_and_the_most_urgent_waiting_one_follows():
    async def scenario(harness):
        await harness.take(1, 2, 3)
        await harness.take(4, priority=Priority.PROMISE)
        assert list(harness.running) == [1, 2]

        await harness.finish(2)

        assert list(harness.running) == [1, 4]
        assert [result.request_id for result in harness.results] == [2]
        assert (harness.slots.held, harness.ended_leases) == ([(1, 1), (3, 1), (4, 1)], 0)

    run_scenario(scenario, limit=2)


def test_fewer_slots_abort_nothing_and_more_are_used_at_once():
    async def scenario(harness):
        await harness.take(1, 2, 3, 4)

        harness.slots.resize(1)
        await harness.finish(1)
        assert list(harness.running) == [2]

        harness.slots.resize(3)
        await settle()
        assert list(harness.running) == [2, 3, 4]

    run_scenario(scenario, limit=2)


def test_duplicate_lease_runs_once():
    async def scenario(harness):
        await harness.take(1)
        await harness.take(1)

        await harness.finish(1)

        assert (len(harness.results), harness.ended_leases, harness.slots.held) == (1, 2, [])

    run_scenario(scenario, limit=5)


def test_revocation_of_another_epoch_or_of_nothing_held_is_ignored():
    async def scenario(harness):
        await harness.take(1, 2)

        harness.slots.revoke([(1, 0), (2, 2), (9, 1)])
        await settle()

        assert harness.slots.held == [(1, 1), (2, 1)]

    run_scenario(scenario, limit=1)


def test_failing_requests_fail_alone_and_keep_their_text_out_of_the_log(caplog, monkeypatch):
    monkeypatch.setattr(messages, "MAX_REPORT_BYTES", 1000)

    async def scenario(harness):
        await harness.take(1, 2, 3, 4)
        await harness.finish(1, RejectedError("Bad \ud800 prompt.", param="messages"))
        await harness.finish(2, KeyError("secret".upper()))
        await harness.finish(3, {"text": "x" * 1000})
        await harness.finish(4, {"text": "fine"})
        return harness.results

    rejected, broken, oversized, fine = results = run_scenario(scenario, limit=4)

    assert [result.status_code for result in results] == [400, 500, 400, 200]
    assert json.loads(bytes(rejected.body)) == messages.error_body(
        "Bad ? prompt.", status_code=400, param="messages"
    )
    assert b"larger than" in bytes(oversized.body)
    assert (broken.usage, oversized.usage, fine.usage) == (Usage(), Usage(), Usage(1, 1))
    assert "KeyError" in caplog.text
    assert "SECRET" not in caplog.text
