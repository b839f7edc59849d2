"""A real worker process, between its server and the control plane."""

import subprocess
import sys

from scheduling.jobs.queries import waiting_reasons
from scheduling.models import Lease, Request, Worker
from tests.scheduling.harness import fresh
from tests.waiting import wait_until

# As on a host that has neither installed.
WITHOUT_ENGINES = (
    "import sys; sys.modules.update(torch=None, vllm=None, django=None); "
    "import workers.cli; workers.cli.main()"
)


def test_a_batch_outlives_its_server_and_is_billed_once(harness, model, customer, server, settings):
    flags = ["--model=tiny", "--name=w", "--engine=server", "--server-model=theirs", "--slots=4"]
    flags += ["--server-url", server.url, "--redis-url", settings.WORKER_REDIS_URL]
    server.start(speed=3000)
    job = harness.submit(customer, 30)
    worker = subprocess.Popen([sys.executable, "-c", WITHOUT_ENGINES, *flags])

    def until(condition):
        assert wait_until(lambda: harness.dispatch() or condition(), 60)

    try:
        until(lambda: fresh(job).answered_requests)
        server.stop()
        until(
            lambda: (
                Worker.objects.get().state == "standby"
                and not Lease.objects.filter(pk__in=Request.objects.values("lease")).exists()
            )
        )
        assert "Waiting for this model's server" in waiting_reasons([fresh(job)])[job.pk]
        assert Request.objects.exists()
        assert not Request.objects.filter(was_lost=True).exists()
        server.start()
        until(lambda: not fresh(job).open_requests)
        worker.terminate()
        assert worker.wait(30) == 0
    finally:
        worker.kill()

    job = fresh(job)
    assert (job.answered_requests, Worker.objects.get().generation) == (30, 1)
    assert job.hold.captured_micro_usd == job.price.cost(job.usage) > 0
