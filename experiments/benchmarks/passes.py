"""How long one pass of the dispatcher takes, as the queue and the number of tenants grow.

This process stands in for the dispatcher. Each timed pass settles a full lease budget of a real
worker's results, and leases the next.
"""

import contextlib
import statistics
import time
from functools import partial

from django.core.files.base import ContentFile
from django.db import connection
from django.db.models import F

from billing.tenants import issue_key
from experiments.benchmarks import batches
from experiments.benchmarks.harness import Harness, start_workers
from experiments.benchmarks.ratios import Growth
from experiments.output import Say
from inferenceflow.stack.options import StackOptions
from inferenceflow.stack.stack import Stack
from scheduling import background
from scheduling.backlog.leases import in_flight
from scheduling.dispatcher.loop import Dispatcher
from scheduling.dispatcher.session import one_session
from scheduling.files.store import save_upload
from scheduling.fleet.broker import get_broker
from scheduling.intake.submission import Submission, submit_job
from scheduling.models import Job, ServedModel

QUEUES = (10_000, 1_000_000)
TENANTS = (10, 1000)
TENANTS_QUEUE = 100_000
_PASSES = 20

_COPY_REQUEST = """
    INSERT INTO scheduling_request
        (job_id, line, custom_id, body, input_tokens, output_limit, prefix)
    SELECT job_id, copy, to_json(copy::text), body, input_tokens, output_limit, prefix
    FROM scheduling_request, generate_series(2, %s) AS copy WHERE job_id = %s
"""


def time_passes(
    stack: Stack, model: ServedModel, options: StackOptions, scale: float, say: Say
) -> tuple[Growth, Growth]:
    """Median seconds of a pass, by the queue's length and by the number of tenants."""
    with start_workers(stack, model, options) as harness, contextlib.ExitStack() as paused:
        for name in ("beat", "control", "dispatcher"):
            paused.enter_context(stack.outage(name))

        def median_pass(requests: int, tenants: int) -> float:
            say(f"Timing passes over {requests:,} requests of {tenants:,} tenants")
            jobs = max(1, round(tenants * scale))
            for _ in range(jobs):
                _queue_job(model, max(2, round(requests * scale / jobs)))
            seconds = _median_pass(harness)
            _empty_queue()
            return seconds

        queue = Growth.of(*(median_pass(requests, 1) for requests in QUEUES))
        return queue, Growth.of(*(median_pass(TENANTS_QUEUE, tenants) for tenants in TENANTS))


def _queue_job(model: ServedModel, requests: int) -> None:
    """Queue a job by admitting one line and copying it, since only the queue is measured."""
    tenant = batches.new_tenant()
    issue_key(tenant)
    (line,) = batches.chat_lines(model.name, ["Hello"], max_tokens=32)
    file = save_upload(tenant, ContentFile(line), filename="benchmark.jsonl")
    job = submit_job(tenant.keys.get(), Submission(file.public_id, Job.Endpoint.CHAT, "24h"))
    background.run_inline(tenant.pk, large=False)
    with connection.cursor() as cursor:
        cursor.execute(_COPY_REQUEST, [requests, job.pk])
    Job.objects.filter(pk=job.pk).update(
        total_requests=requests,
        open_input_tokens=F("open_input_tokens") * requests,
        open_output_limit=F("open_output_limit") * requests,
    )


def _median_pass(harness: Harness) -> float:
    broker, key = get_broker(), harness.worker.address.reports
    dispatcher = Dispatcher(get_broker())

    def has_answered(leased: int) -> bool:
        return sum(b'"result"' in report for report in broker.redis.lrange(key, 0, -1)) >= leased

    seconds: list[float] = []
    with one_session():
        dispatcher.discover()
        dispatcher.run_passes(expire=False)
        while len(seconds) < _PASSES and (leased := in_flight(harness.model).by_worker.total()):
            harness.wait_for(partial(has_answered, leased), poll_seconds=0.05)
            began = time.perf_counter()
            dispatcher.run_passes(expire=False)
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def _empty_queue() -> None:
    Job.objects.filter(status__in=Job.ACTIVE).update(status=Job.Status.CANCELLED)
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE scheduling_request, scheduling_lease")
