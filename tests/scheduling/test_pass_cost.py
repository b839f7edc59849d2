"""What a pass of the dispatcher costs, and how often it runs."""

from django.db import connection
from django.test.utils import CaptureQueriesContext
from msgspec.structs import replace

from scheduling.dispatcher.loop import (
    IDLE_TICK_SECONDS,
    MIN_INTERVAL_SECONDS,
    TICK_SECONDS,
    Dispatcher,
)
from scheduling.intake import admission
from scheduling.models import Job, Worker, WorkerSample
from tests.factories import chat_line, make_customer
from workers.messages import Counters, OwnArguments, Telemetry


def beat(worker, second):
    counters = Counters(seconds=second, busy_seconds=second, output_tokens=second)
    worker.extra["telemetry"] = Telemetry(
        in_flight=0, counters=counters, own_arguments=OwnArguments(tool_parser=True)
    )
    worker.beat()


def test_statements_do_not_grow_with_workers_and_jobs(harness, settings):
    settings.SCHEDULER_V2_ENABLED = settings.ADAPTIVE_DISPATCH_ENABLED = True
    lines = [chat_line(n, f"{'Be brief. ' * 9}{n}", max_tokens=1000) for n in range(30)]
    workers, seconds = [], iter(range(1, 100))

    def statements_with(count):
        for n in range(len(workers), count):
            workers.append(harness.start_worker(f"w{n}", most_slots=8))
            harness.submit(make_customer(f"tenant{n}"), lines)
        for worker in workers:
            worker.take()
            beat(worker, next(seconds))
        harness.dispatch()
        for worker in workers:
            for request in worker.take()[:4]:
                worker.answer(request, output_tokens=1000)
            beat(worker, next(seconds))
        samples = WorkerSample.objects.count()
        with CaptureQueriesContext(connection) as queries:
            harness.dispatch()
        assert WorkerSample.objects.count() == samples + count
        assert Job.objects.filter(answered_requests__gt=0).count() > count // 4
        return len(queries)

    assert statements_with(3) + 3 >= statements_with(16)  # Three are for growing the holds.


def test_counters_that_fall_back_unseen_spoil_no_other_workers_heartbeat(harness, customer):
    odd, honest = harness.start_worker("odd"), harness.start_worker("honest")
    for generation, second, tokens in ((1, 10, 100), (0, 10, 0), (1, 100, 0)):
        odd.extra["telemetry"] = Telemetry(counters=Counters(seconds=second, input_tokens=tokens))
        odd.send(replace(odd.heartbeat(), generation=generation))
        honest.send(last := honest.heartbeat())
        harness.dispatch()

    assert Worker.objects.get(name="honest").sequence == last.sequence


def test_passes_slow_down_only_while_no_engine_waits(harness, customer):
    worker, loop = harness.start_worker(), Dispatcher(harness.broker)
    loop.discover()
    loop.run_passes()
    assert loop.report_interval > loop.tick_seconds == IDLE_TICK_SECONDS

    harness.submit(customer, 100)
    for _ in range(7):
        loop.run_passes()
        worker.answer(worker.take()[0])
    assert loop.report_interval == TICK_SECONDS

    for _ in range(3):
        worker.answer_all()
        loop.run_passes()
    assert loop.report_interval == MIN_INTERVAL_SECONDS


def test_a_best_effort_job_is_forecast_without_the_models_lock(harness, customer, monkeypatch):
    taken = []
    monkeypatch.setattr(admission, "lock", lambda *key: taken.append(key))

    assert harness.submit(customer, 1).status == "in_progress"
    assert not taken
    harness.submit(customer, 1, strict=True)
    assert taken
