"""From heartbeats to samples, slots and traces."""

import json
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.utils import timezone

from billing.errors import DomainError
from scheduling.fleet import samples
from scheduling.fleet.slots import set_slot_policy
from scheduling.models import Host, RequestTrace, Worker, WorkerSample
from workers import messages
from workers.messages import Counters, Telemetry, Timing


def report(
    harness, worker, seconds, busy=None, tokens=None, *, after=0, preemptions=None, **gauges
):
    counters = Counters(
        seconds=seconds, busy_seconds=busy, output_tokens=tokens, preemptions=preemptions
    )
    worker.extra["telemetry"] = Telemetry(counters=counters, **gauges)
    worker.beat()
    harness.dispatch(after=after)
    worker.take()
    return worker.assignment.slots


def stored(*fields):
    return list(WorkerSample.objects.order_by("pk").values_list(*fields))


def test_a_sample_closes_every_third_heartbeat_and_when_the_worker_goes_idle(harness):
    worker = harness.start_worker()
    for second in range(5):
        report(harness, worker, second, second, 100 * second, in_flight=2, kv_usage=0.5)
    for second in (5, 6, 30, 70):
        report(harness, worker, second, 4.5, 450, in_flight=0)

    assert stored("seconds", "busy_seconds", "output_tokens", "kv_usage") == [
        (3, 3, 300, 0.5),
        (2, 1.5, 150, None),
        (65, 0, 0, None),
    ]
    missing = stored("steps", "preemptions", "gpu_utilization", "gpu_power_watts")
    assert set(missing) == {(None, None, None, None)}


def test_no_sample_spans_a_reset_an_impossible_step_or_a_restart(harness):
    worker = harness.start_worker()
    for counters in [(0, 0, 0), (3, 3, 30), (4, 4, 90), (6, 6, 40), (9, 9, 47), (12, 99, 50)]:
        report(harness, worker, *counters)
    worker = harness.start_worker()
    for counters in [(100, 100, 1000), (103, 103, 1005)]:
        report(harness, worker, *counters)

    assert stored("generation", "counter_epoch", "output_tokens") == [
        (1, 1, 30),
        (1, 2, 7),
        (2, 4, 5),
    ]


@pytest.mark.parametrize("seconds", ["NaN", "1e999", "1e14", "-1", "null"])
def test_a_heartbeat_with_a_huge_counter_is_no_report(harness, seconds):
    worker = harness.start_worker(telemetry=Telemetry(counters=Counters(seconds=7.5)))
    wild = messages.encode(worker.heartbeat()).replace(b":7.5", f":{seconds}".encode())

    with pytest.raises(ValueError, match="not a report"):
        messages.decode_report(wild)


def test_one_workers_error_does_not_stop_the_others_leases(harness, customer):
    broken, sound = harness.start_worker("broken"), harness.start_worker("sound")
    Worker.objects.filter(name="broken").update(telemetry={"counters": 1})
    harness.submit(customer, 100)

    report(harness, broken, 1)

    assert sound.take()


def test_an_override_reaches_a_running_worker_and_can_be_undone(harness, model, customer):
    worker = harness.start_worker(slots=8)
    harness.submit(customer, 100)

    previous = set_slot_policy(model, fixed=20)
    assert report(harness, worker, 0) == 20
    report(harness, worker, 1)
    assert Worker.objects.values_list("slot_policy", "reported_slots").get() == ("fixed", 20)
    assert len(worker.held) == 30

    assert set_slot_policy(model, **previous) == {"fixed": 20, "adaptive": None}
    assert report(harness, worker, 2) == 8
    for wrong in ({"fixed": 0}, {"fixed": 5000}, {"fixed": 4, "adaptive": True}):
        with pytest.raises(DomainError, match=r"slots must be from 1|both fixed and adaptive"):
            set_slot_policy(model, **wrong)


FULL = {"in_flight": 8, "running": 8, "waiting": 0}
OVERFULL = {"in_flight": 8, "running": 5, "waiting": 3}


@pytest.mark.parametrize(
    ("setting", "override", "most_slots", "slots"),
    [
        (True, None, 32, 16),
        (False, True, 32, 16),
        (False, None, 32, 8),
        (True, False, 32, 8),
        (True, None, None, 8),  # Started with --slots.
    ],
)
def test_slots_rise_only_where_allowed(
    harness, model, settings, setting, override, most_slots, slots
):
    settings.ADAPTIVE_DISPATCH_ENABLED = setting
    set_slot_policy(model, adaptive=override)
    worker = harness.start_worker(slots=8, most_slots=most_slots)

    assert report(harness, worker, 1, kv_usage=0.1, **FULL) == slots


@pytest.mark.parametrize(
    ("adaptive", "kv_usage", "kv_limited_concurrency"),
    [(True, 0.01, 64), (True, 0.25, 28), (False, 0.01, 8), (True, None, 8)],
)
def test_a_workers_kv_limited_concurrency_follows_its_ceiling_and_cache_even_when_idle(
    harness, model, adaptive, kv_usage, kv_limited_concurrency
):
    set_slot_policy(model, adaptive=adaptive)
    worker = harness.start_worker(slots=8, most_slots=64)

    report(harness, worker, 1, kv_usage=kv_usage, **FULL)
    report(harness, worker, 2, kv_usage=kv_usage and 0, running=0, waiting=0)

    assert Worker.objects.get().kv_limited_concurrency == kv_limited_concurrency


def test_an_untrusted_host_cannot_raise_its_own_ceiling(harness, model):
    set_slot_policy(model, adaptive=True)
    worker = harness.start_worker(slots=8, most_slots=4096)
    Host.objects.create(name="w1", served_model=model, password_digest="0" * 64, max_slots=10)

    assert report(harness, worker, 1, kv_usage=0.1, **FULL) == 10


def test_a_paused_worker_gets_no_leases_until_its_cache_has_room(harness, model, customer):
    set_slot_policy(model, adaptive=True)
    worker = harness.start_worker(slots=8)
    assert report(harness, worker, 1, kv_usage=1, **OVERFULL) == 0
    harness.submit(customer, 100)

    report(harness, worker, 2, kv_usage=1, after=1, **OVERFULL)
    assert not worker.held
    assert report(harness, worker, 3, kv_usage=0.8, after=1, **OVERFULL) == 6
    assert worker.held


def test_new_preemptions_lower_the_slots_and_only_a_stuck_engine_is_stale(harness, model):
    set_slot_policy(model, adaptive=True)
    worker = harness.start_worker(slots=8)
    tight, idle = OVERFULL | {"kv_usage": 0.95}, {"running": 0, "waiting": 0, "kv_usage": 0}

    assert [report(harness, worker, s, preemptions=5, **tight) for s in (1, 2)] == [8, 8]
    assert report(harness, worker, 3, preemptions=6, **tight) == 6
    assert report(harness, worker, 99, preemptions=6, after=96, **idle) == 6
    assert report(harness, worker, 99, preemptions=6, after=30, **tight) == 8


def test_traces_are_optional_and_hold_only_timing(harness, model, customer, capsys):
    worker = harness.start_worker()
    untraced = harness.submit(customer, 1)
    harness.run(worker)
    with pytest.raises(CommandError, match="TRACE_REQUESTS"):
        call_command("traces", untraced.public_id)

    model.trace_requests = True
    model.save(update_fields=["trace_requests"])
    job = harness.submit(customer, 1)
    harness.dispatch()
    (request,) = worker.take()
    for _ in range(2):
        worker.answer(request, timing=Timing(1, 2, 4))
    harness.dispatch(after=5)
    call_command("traces", job.public_id)

    trace = json.loads(capsys.readouterr().out)
    assert trace.pop("settled_at") > trace.pop("leased_at")
    assert trace == {
        "line": 1,
        "worker": "w1",
        "generation": 1,
        "status_code": 200,
        "input_tokens": request.input_tokens,
        "output_tokens": 10,
        "taken": 1,
        "started": 2,
        "finished": 4,
    }


def test_old_samples_and_traces_are_pruned(harness, customer, settings):
    settings.TRACE_REQUESTS = True
    worker = harness.start_worker()
    harness.submit(customer, 1)
    harness.run(worker)
    for second in (0, 3):
        report(harness, worker, second, second)

    for days, left in [(13, 1), (15, 0)]:
        samples.prune(timezone.now() + timedelta(days=days))
        assert (WorkerSample.objects.count(), RequestTrace.objects.count()) == (left, left)
