"""One tenant's many tiny batches, which cost the control plane far more than their lines do."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
from django.db.models import Max, Min

from billing.errors import DomainError
from experiments.benchmarks import batches
from experiments.benchmarks.cpu import cpu_seconds, describe_cpu, milliseconds_each
from experiments.benchmarks.load import Setup, run_job, short_chats
from scheduling.models import Job

BATCHES = 1000
LINES = 2
_CLIENTS = 8


@dataclass(frozen=True, slots=True)
class SmallBatches:
    batches: int
    seconds: float  # From the first create call until the last output file was ready.
    creating_seconds: float  # The part of that until the last create call.
    cpu_ms_per_batch: dict[str, float]

    def __str__(self) -> str:
        return (
            f"One tenant's {self.batches:,} batches of {LINES} lines took {self.seconds:.1f} s, of "
            f"which creating them took {self.creating_seconds:.1f}. CPU ms for each: "
            f"{describe_cpu(self.cpu_ms_per_batch)}."
        )


def many_small_batches(setup: Setup) -> SmallBatches:
    """Time the batches on an instant worker. Each has a file of its own, uploaded beforehand."""
    count, model = setup.config.scaled(BATCHES), setup.chat_model("small-batches")
    setup.say(f"Running {count:,} batches of {LINES} lines")
    content = b"".join(short_chats(model, LINES))
    with (
        setup.workers(model, [None]) as harness,
        batches.new_customer(setup.stack) as customer,
        httpx.Client(base_url=setup.stack.base_url, headers=customer.auth_headers) as http,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        http.timeout = httpx.Timeout(60)

        def upload(_: int) -> str:
            reply = http.post("/files", data={"purpose": "batch"}, files={"file": content})
            return str(reply.raise_for_status().json()["id"])

        def create(file_id: str) -> str:
            terms = {"endpoint": Job.Endpoint.CHAT, "completion_window": "24h"}
            reply = http.post("/batches", json={"input_file_id": file_id, **terms})
            return str(reply.raise_for_status().json()["id"])

        run_job(harness, short_chats(model, setup.config.scaled(BATCHES)))  # Loads the tokenizer.
        files = list(clients.map(upload, range(count)))
        with cpu_seconds(harness.all_processes) as used:
            jobs = Job.objects.filter(public_id__in=list(clients.map(create, files)))
            active = Job.objects.filter(revision__served_model=model, status__in=Job.ACTIVE)
            unread = Job.objects.filter(status=Job.Status.VALIDATING)
            harness.wait_for(lambda: not (unread.exists() or active.exists()))
    for job in jobs.select_related("hold"):
        if job.answered_requests != LINES:
            raise DomainError(f"{job} was not answered: {job.errors or job.errors_by_code}.")
        batches.check_billed(job)
    times = jobs.aggregate(first=Min("created_at"), last=Max("created_at"), end=Max("completed_at"))
    return SmallBatches(
        batches=count,
        seconds=(times["end"] - times["first"]).total_seconds(),
        creating_seconds=(times["last"] - times["first"]).total_seconds(),
        cpu_ms_per_batch=milliseconds_each([used], count),
    )
