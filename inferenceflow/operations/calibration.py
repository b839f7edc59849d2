"""A short workload that shows the estimator what each part of an engine's work costs.

It runs as ordinary jobs of a tenant of its own, so no customer pays for it or inherits its lengths.
"""

import json
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from django.core.files.base import ContentFile
from django.utils import timezone

from billing import ledger, tenants
from billing.errors import DomainError
from billing.models import ApiKey, Tenant
from billing.money import MICRO_PER_USD
from scheduling.files.store import delete_file, save_upload
from scheduling.fleet.workers import ready_workers
from scheduling.forecasting.snapshot import Snapshot
from scheduling.forecasting.speeds import SpeedModel
from scheduling.intake.submission import Submission, submit_job
from scheduling.jobs.queries import get_job
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, ServedModel

TENANT = "inferenceflow-calibration"
DEFAULT_SECONDS = 60
_CREDIT = 1000 * MICRO_PER_USD
_MOST_REQUESTS = 4096
_MOST_ROUNDS = 3
_MOST_JOBS = 8  # In one phase.
_NO_WORKER_SECONDS = 30
_INPUTS_A_LINE = 8  # Of embeddings.
_TOKEN_IDS = range(100, 250)  # In any vocabulary.


@dataclass(frozen=True, slots=True, kw_only=True)
class Phase:
    name: str
    crowd: float  # The first job's requests, as a share of all slots.
    input: int
    output: int
    longer: bool = False  # Later jobs get longer answers, not more requests.


PHASES = (
    Phase(name="lone requests", crowd=0, input=8, output=16, longer=True),
    Phase(name="long prompts", crowd=0.25, input=256, output=2),
    Phase(name="full batches", crowd=1.5, input=8, output=16),
    Phase(name="half-full batches", crowd=0.5, input=32, output=16, longer=True),
)
EMBEDDING_PHASES = (
    Phase(name="long inputs", crowd=0.25, input=256, output=0),
    Phase(name="short inputs", crowd=0.5, input=32, output=0),
)


class Calibration:
    def __init__(
        self, model: ServedModel, *, say: Callable[[str], None], seconds: float = DEFAULT_SECONDS
    ) -> None:
        self._revision, self._seconds, self._say = model.current_revision, seconds, say
        self._slots = sum(
            worker.slots for worker in ready_workers().filter(revision=self._revision)
        )
        if not self._slots:
            raise DomainError(f"No worker is ready for {model}: start one, then calibrate.")
        self._key = _funded_key()

    def run(self) -> SpeedModel:
        phases = EMBEDDING_PHASES if self._revision.embedding_size else PHASES
        for round_number in range(_MOST_ROUNDS):
            for phase in phases:
                self._say(f"Measuring {phase.name}")
                self._measure(phase, 2**round_number * self._seconds / len(phases))
            evidence = Snapshot.read(self._revision, timezone.now()).speed_model
            if evidence and evidence.has_enough_samples:
                return evidence
        raise DomainError("The workers reported too little to calibrate on: give more --seconds.")

    def _measure(self, phase: Phase, seconds: float) -> None:
        """Each job is sized by the last, since engines differ in speed a thousandfold."""
        room = self._revision.context_length // 2
        count, output = max(1, round(phase.crowd * self._slots)), phase.output
        for _ in range(_MOST_JOBS):
            took = self._run_job(count, min(phase.input, room), min(output, room))
            seconds -= took
            growth = min(8, seconds / took)
            if growth < 0.5:
                return
            if phase.longer:
                output = min(room, max(phase.output, round(output * growth)))
            else:
                count = min(_MOST_REQUESTS, max(1, round(count * growth)))

    def _run_job(self, count: int, input_tokens: int, output: int) -> float:
        """Returns the seconds for which it ran."""
        lines = (self._line(number, input_tokens, output) for number in range(count))
        content = ContentFile("\n".join(lines).encode())
        file = save_upload(self._key.tenant, content, filename="calibration.jsonl")
        endpoint = Job.Endpoint.COMPLETIONS if output else Job.Endpoint.EMBEDDINGS
        job = submit_job(self._key, Submission(file.public_id, endpoint, "24h"))
        try:
            job = self._wait_for(job)
        except BaseException:
            cancel_job(job.pk)
            raise
        finally:
            # These were made before the speed was known, so their errors would widen every bound.
            job.predictions.all().delete()
        for stored in filter(None, (file, job.output_file, job.error_file)):
            delete_file(job.tenant, stored.public_id)
        if not (job.answered_requests and job.in_progress_at and job.finalizing_at):
            cause = job.errors[0]["message"] if job.errors else ", ".join(job.errors_by_code)
            raise DomainError(f"The calibration job {job} was not answered: {cause}")
        return (job.finalizing_at - job.in_progress_at).total_seconds()

    def _line(self, number: int, input_tokens: int, output: int) -> str:
        def prompt() -> list[int]:
            return random.choices(_TOKEN_IDS, k=input_tokens)  # Never in the prefix cache.

        body: dict[str, object] = {"model": self._revision.served_model.name}
        if output:
            body |= {"prompt": prompt(), "max_tokens": output, "ignore_eos": True}
        else:
            body["input"] = [prompt() for _ in range(_INPUTS_A_LINE)]
        return json.dumps({"custom_id": str(number), "body": body})

    def _wait_for(self, job: Job) -> Job:
        seen_at = time.monotonic()
        while (job := get_job(job.tenant, job.public_id)).status in Job.ACTIVE:
            if ready_workers().filter(revision=self._revision).exists():
                seen_at = time.monotonic()
            elif time.monotonic() > seen_at + _NO_WORKER_SECONDS:
                raise DomainError("The workers have gone: start one, then calibrate again.")
            time.sleep(0.2)
        return job


def _funded_key() -> ApiKey:
    tenant = Tenant.objects.filter(name=TENANT).first() or tenants.create_tenant(TENANT)
    if (missing := _CREDIT - tenant.wallet.available_micro_usd) > 0:
        ledger.credit(tenant.pk, missing, source=f"calibration:{uuid.uuid4()}", memo="Calibration")
    if not tenant.keys.exists():
        tenants.issue_key(tenant, name="never shown")
    return tenant.keys.earliest("pk")
