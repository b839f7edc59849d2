"""Faults between the workers and the dispatcher: reports that are lost, doubled and late."""

from collections import defaultdict
from typing import Any, cast

import msgspec
import redis

from experiments import tiny_model
from experiments.drill.scenario import Scenario
from workers import messages
from workers.messages import Address, Result, Usage

_RESULTS_TAKEN = 8

Reports = dict[bytes, list[bytes]]  # By list, oldest first.


def lose_reports(scenario: Scenario) -> None:
    with scenario.target.connect_to_redis() as client:
        _intercept(scenario, client)


def double_reports(scenario: Scenario) -> None:
    """Deliver reports twice within one pass, and once more after they have been settled."""
    with scenario.target.connect_to_redis() as client:
        taken = _intercept(scenario, client)
        _deliver(client, {key: reports * 2 for key, reports in taken.items()})
        ids = [result.request_id for _, result in _results(taken)]
        scenario.target.wait("doubled results to settle", lambda: scenario.target.have_ended(ids))
        _deliver(client, taken)


def delay_reports(scenario: Scenario) -> None:
    """Deliver each result just after its request was requeued, and before it has run again.

    The late copy is altered, as a real engine's new sample would be. The simulated engine always
    gives the same answer, which would hide a stale result that got through.
    """
    current = "SELECT id, epoch FROM scheduling_request WHERE lease_id IS NOT NULL"
    with scenario.target.connect_to_redis() as client:
        taken = _intercept(scenario, client)
        waiting = _results(taken)

        def deliver_the_stale() -> bool:
            nonlocal waiting
            leased = set(scenario.target.query(current))
            for key, result in waiting:
                if (result.request_id, result.epoch) not in leased:
                    _deliver(client, {key: [encode_altered(result)]})
            waiting = [(key, r) for key, r in waiting if (r.request_id, r.epoch) in leased]
            return not waiting

        scenario.target.wait("withheld results to go stale", deliver_the_stale)
        _deliver(client, taken)  # The old heartbeats too.


def _intercept(scenario: Scenario, client: redis.Redis) -> Reports:
    """Take reports before the dispatcher can: Redis serves a blocked reader at the push itself."""
    keys = [
        Address(worker.name, tiny_model.NAME).reports for worker in scenario.target.stack.workers
    ]
    taken: Reports = defaultdict(list)

    def take_more() -> bool:
        popped = client.blmpop(5, len(keys), *keys, direction="RIGHT", count=1000)
        if popped:
            key, reports = cast(list[Any], popped)
            taken[key] += reports
        return len(_results(taken)) >= _RESULTS_TAKEN

    def take_enough() -> bool:
        scenario.reach_mid_run()
        return any(take_more() for _ in range(2 * _RESULTS_TAKEN))

    scenario.target.wait("results to intercept", take_enough)
    return taken


def _results(taken: Reports) -> list[tuple[bytes, Result]]:
    decoded = [(key, messages.decode_report(data)) for key in taken for data in taken[key]]
    return [(key, report) for key, report in decoded if isinstance(report, Result)]


def encode_altered(result: Result) -> bytes:
    """Encode the result with other usage, and a chat with other text, so that the audit can tell
    if it was accepted."""
    body = msgspec.json.decode(result.body)
    if "choices" in body:
        body["choices"][0]["message"]["content"] = "stale"
        body["usage"]["completion_tokens"] = 1
    changes = {
        "body": msgspec.Raw(msgspec.json.encode(body)),
        "usage": Usage(result.usage.input_tokens, 1),
    }
    return messages.encode(msgspec.structs.replace(result, **changes))


def _deliver(client: redis.Redis, reports: Reports) -> None:
    for key, data in reports.items():
        client.lpush(key, *data)
    client.publish(messages.WAKE_CHANNEL, "")
