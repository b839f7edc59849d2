from datetime import timedelta

from django.utils import timezone

from inferenceflow.monitoring.stats import backlogs, promises_at_risk, worker_stats
from scheduling.models import Job, ModelRevision, Prediction, Worker
from tests.factories import make_model
from workers.messages import Counters, Telemetry


def predict(job, finish_at, *, is_first=False):
    Prediction.objects.create(
        job=job,
        is_first=is_first,
        made_at=timezone.now(),
        finish_at=finish_at,
        finish_by=finish_at + timedelta(minutes=1),
        calibrated=True,
        provenance={},
    )


def test_a_backlog_counts_what_is_unanswered_and_ends_with_its_last_job(harness, customer):
    make_model("unused")
    worker = harness.start_worker()
    soon, later = harness.submit(customer, 5), harness.submit(customer, 20)
    harness.dispatch()
    worker.answer(worker.take()[0])
    harness.dispatch()
    now = timezone.now()
    predict(soon, now + timedelta(days=9), is_first=True)
    predict(soon, now + timedelta(minutes=1))
    predict(later, now + timedelta(minutes=5))

    busy, unused = backlogs(now)

    assert (busy.jobs, busy.requests, busy.ready_workers) == (2, 24, 1)
    assert (busy.finish_at - now, busy.finish_by - now) == (timedelta(0, 300), timedelta(0, 360))
    assert (unused.jobs, unused.requests, unused.ready_workers, unused.finish_at) == (0, 0, 0, None)


def test_a_promise_is_at_risk_if_late_likely_late_or_without_a_worker(harness, customer):
    harness.start_worker()
    safe, slow, late, unpromised = (harness.submit(customer, 1) for _ in range(4))
    now = timezone.now()
    Job.objects.exclude(pk=unpromised.pk).update(strict=True)
    Job.objects.filter(pk=late.pk).update(deadline_at=now - timedelta(seconds=1))
    predict(safe, now)
    for job in (slow, unpromised):
        predict(job, job.deadline_at + timedelta(seconds=1))

    assert list(promises_at_risk(now)) == [late, slow]
    Worker.objects.update(paused=True)
    assert list(promises_at_risk(now)) == [late, safe, slow]


def test_a_workers_load_is_shown_only_while_it_sends_heartbeats(harness):
    worker = harness.start_worker()
    for seconds in (0, 4, 8):
        counters = Counters(seconds=seconds, busy_seconds=seconds, output_tokens=50 * seconds)
        worker.extra["telemetry"] = Telemetry(in_flight=3, kv_usage=0.25, counters=counters)
        worker.beat()
        harness.dispatch()
    now = Worker.objects.get().last_seen_at

    def loads(**later):
        found = worker_stats(now + timedelta(**later))
        return [(w.status, w.in_flight, w.kv_usage, w.tokens_per_second) for w in found]

    assert loads() == [("ready", 3, 0.25, 50)]
    assert loads(minutes=1) == [("silent", None, None, None)]
    assert loads(hours=2) == []


def test_an_embedding_workers_speed_is_of_its_input(harness):
    worker = harness.start_worker()
    for seconds in (0, 4, 8):
        counters = Counters(seconds=seconds, busy_seconds=seconds, input_tokens=900 * seconds)
        worker.extra["telemetry"] = Telemetry(in_flight=3, counters=counters)
        worker.beat()
        harness.dispatch()
    ModelRevision.objects.update(embedding_size=384)

    (load,) = worker_stats(Worker.objects.get().last_seen_at)

    assert (load.tokens_per_second, load.output_per_second) == (900, None)
