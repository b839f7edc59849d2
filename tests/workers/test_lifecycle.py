"""A real worker process, from its first heartbeat to its exit code."""

import json
import signal

import msgspec
import pytest

from tests.workers.control_plane import MODEL, chat, lasting, wait_until
from workers import messages

FOREVER = 10**5


def test_worker_takes_no_lease_until_it_is_assigned(start_worker):
    plane = start_worker("--revision", "a1", "--slots", "3", ready=False)
    ids = plane.lease(chat())
    waiting = plane.await_heartbeat(lambda beat: beat.sequence >= 2)
    assert (waiting.state, waiting.generation, waiting.revision) == ("loading", 0, "a1")
    assert plane.queued() == 1

    plane.assign(slots=2)

    (result,) = plane.await_results(1)
    assert ([result.request_id], result.epoch, result.status_code) == (ids, 1, 200)
    assert json.loads(bytes(result.body))["model"] == "tiny"
    ready = plane.await_state("ready")
    assert (ready.generation, ready.configured_slots, ready.slots) == (7, 3, 2)


def test_a_simulated_load_takes_its_time(start_worker):
    plane = start_worker("--simulated-load-seconds", "600", ready=False)
    plane.assign()

    assigned = plane.await_heartbeat(lambda beat: beat.generation == 7)

    assert plane.await_heartbeat(lambda beat: beat.sequence > assigned.sequence).state == "loading"


def test_sigterm_finishes_what_is_held_and_takes_no_more(start_worker):
    plane = start_worker("--simulated-speed", "700", "--slots", "1")
    held = plane.lease(lasting(150), lasting(20))
    plane.await_held(*held)

    plane.process.terminate()
    plane.await_state("draining")
    plane.lease(chat())

    assert plane.await_exit() == 0
    assert [result.request_id for result in plane.results] == held
    assert (plane.reports[-1].state, plane.reports[-1].held) == ("stopped", [])
    assert plane.queued() == 1


@pytest.mark.parametrize(("drain_seconds", "second_signal"), [("0.2", False), ("600", True)])
def test_drain_is_cut_short_without_failing_anything(start_worker, drain_seconds, second_signal):
    plane = start_worker("--simulated-speed", "1", "--drain-seconds", drain_seconds)
    plane.await_held(*plane.lease(lasting(FOREVER)))

    plane.process.send_signal(signal.SIGINT)
    if second_signal:
        plane.await_state("draining")
        plane.process.send_signal(signal.SIGINT)

    assert plane.await_exit() == 0
    assert plane.results == []
    assert (plane.reports[-1].state, plane.reports[-1].held) == ("stopped", [(1, 1)])


def test_sigterm_stops_a_worker_that_is_still_loading(start_worker):
    plane = start_worker(ready=False)

    plane.process.terminate()

    assert plane.await_exit() == 0
    assert plane.heartbeats[-1].state == "stopped"


@pytest.mark.parametrize("fault", ["--simulated-die-on", "--simulated-hang-on"])
def test_broken_engine_ends_the_worker_and_fails_no_request(start_worker, fault):
    plane = start_worker("--simulated-speed", "1", fault, "POISON", "--hang-seconds", "0.4")

    plane.lease(lasting(FOREVER), chat("a POISON pill"))

    assert plane.await_exit() == 1
    assert plane.results == []
    assert (plane.reports[-1].state, plane.reports[-1].held) == ("crashed", [(1, 1), (2, 1)])


def test_neither_idleness_nor_a_long_request_is_a_hang(start_worker):
    plane = start_worker("--simulated-speed", "700", "--hang-seconds", "0.2")
    sequence = plane.heartbeats[-1].sequence
    plane.await_heartbeat(lambda beat: beat.sequence > sequence)

    plane.lease(lasting(80))

    assert plane.await_results(1)[0].status_code == 200


@pytest.mark.parametrize(("restart", "exit_code"), [(False, 78), (True, 1)])
def test_dismissal_ends_the_worker_with_the_reason_as_its_last_line(
    start_worker, restart, exit_code
):
    plane = start_worker(ready=False)

    order = messages.Dismissal(boot_id=plane.boot_id, reason="No such model.", restart=restart)
    plane.send(messages.DISMISS_TASK, order)

    assert plane.await_exit() == exit_code
    assert plane.log.splitlines()[-1] == "No such model."


def test_a_worker_never_answers_for_a_revision_that_it_has_not_loaded(start_worker):
    plane = start_worker()

    plane.assign(model=msgspec.structs.replace(MODEL, revision="b2"))

    assert plane.await_exit() == 1
    assert "Another revision" in plane.log.splitlines()[-1]


def test_result_comes_before_any_heartbeat_that_leaves_its_request_out(start_worker):
    plane = start_worker("--simulated-speed", "2000", "--slots", "20")
    ids = plane.lease(*(lasting(10 + number) for number in range(60)))
    slots = iter([19, 20] * 5000)

    def provoke_heartbeats():
        plane.assign(next(slots))
        return len(plane.results) == len(ids)

    wait_until(provoke_heartbeats)

    unreported, checked = set(), 0
    for report in plane.reports:
        if isinstance(report, messages.Result):
            unreported.discard((report.request_id, report.epoch))
        else:
            assert unreported <= set(report.held)
            checked += bool(unreported)
            unreported = set(report.held)
    assert checked > 1
