"""Calibration: a short workload from which the speed model learns an engine's costs.

It runs as ordinary jobs of an internal tenant, so no customer pays for it, and its output lengths
do not affect any customer's predictions.
"""

import base64
import io
import json
import random
import string
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from django.core.files.base import ContentFile
from django.utils import timezone
from PIL import Image

from billing import ledger, tenants
from billing.errors import DomainError
from billing.models import ApiKey, Tenant
from billing.money import MICRO_PER_USD
from scheduling.catalog.served_models import endpoints_of
from scheduling.files.store import delete_file, save_upload
from scheduling.fleet.pools import pool_served_models
from scheduling.fleet.workers import ready_workers
from scheduling.forecasting.snapshot import Snapshot
from scheduling.forecasting.speeds import SpeedModel
from scheduling.intake.submission import Submission, submit_job
from scheduling.jobs.queries import get_job
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, ModelRevision, ServedModel

TENANT = "inferenceflow-calibration"
DEFAULT_SECONDS = 60
_CREDIT = 1000 * MICRO_PER_USD
_MAX_REQUESTS = 4096
_MAX_ROUNDS = 3
_MAX_JOBS_PER_PHASE = 8
_FULL_JOBS_PER_PHASE = 3
_NO_WORKER_SECONDS = 30
_POOL_WINDOW = "5m"  # Short, or a busy pool would put the job off for hours.
_INPUTS_PER_LINE = 8
_TOKEN_IDS = range(100, 250)  # Valid in any vocabulary.
_IMAGE_SIZE = (1024, 256)
_USUAL_IMAGE_TOKENS = 2048  # Of one of that size, where only a bound is known.


@dataclass(frozen=True, slots=True, kw_only=True)
class Phase:
    name: str
    slot_share: float  # The first job's requests, as a share of all slots.
    input: int
    output: int
    grows_output: bool = False  # Later jobs get longer answers, not more requests.
    may_have_images: bool = False  # On a model that sees. Their tokens cost the most.


PHASES = (
    Phase(name="lone requests", slot_share=0, input=8, output=16, grows_output=True),
    Phase(name="long prompts", slot_share=0.25, input=256, output=2, may_have_images=True),
    Phase(name="full batches", slot_share=1.5, input=8, output=16),
    Phase(name="half-full batches", slot_share=0.5, input=32, output=16, grows_output=True),
)
INPUT_PHASES = (  # For models with no output.
    Phase(name="long inputs", slot_share=0.25, input=256, output=0),
    Phase(name="short inputs", slot_share=0.5, input=32, output=0),
)


class Calibration:
    def __init__(
        self, model: ServedModel, *, say: Callable[[str], None], seconds: float = DEFAULT_SECONDS
    ) -> None:
        self._revision, self._seconds, self._say = model.current_revision, seconds, say
        workers = ready_workers().filter(revision=self._revision)
        self._slots = self._ready_slots()
        self._uses_images = _fits_an_image(self._revision) and all(w.takes_images for w in workers)
        if not (self._slots or self._is_pooled()):
            raise DomainError(f"No worker is ready for {model}: start one, then calibrate.")
        self._key = _funded_key()

    def run(self) -> SpeedModel:
        if not self._slots:
            self._say(f"Waiting for a pooled worker to load {self._revision.served_model}")
            self._run_job(1, 8, int(self._revision.writes_text), images=False)
            self._slots = max(1, self._ready_slots())
        phases = PHASES if self._revision.writes_text else INPUT_PHASES
        for round_number in range(_MAX_ROUNDS):
            for phase in phases:
                self._say(f"Measuring {phase.name}")
                self._measure(phase, 2**round_number * self._seconds / len(phases))
            speed_model = Snapshot.read(self._revision, timezone.now()).speed_model
            if speed_model and speed_model.has_enough_samples:
                return speed_model
        raise DomainError("The workers reported too little to calibrate on: give more --seconds.")

    def _ready_slots(self) -> int:
        return sum(worker.slots for worker in ready_workers().filter(revision=self._revision))

    def _is_pooled(self) -> bool:
        return self._revision.served_model.name in pool_served_models(timezone.now())

    def _measure(self, phase: Phase, seconds: float) -> None:
        """Run jobs for about `seconds`, each sized by the last: engines differ a thousandfold.

        Every other job is greedy. Customers send both kinds, and sampling makes a token slower.
        """
        max_tokens = self._revision.context_length // 2
        count, output = max(1, round(phase.slot_share * self._slots)), phase.output
        images = phase.may_have_images and self._uses_images
        job_seconds = seconds / _FULL_JOBS_PER_PHASE
        for number in range(_MAX_JOBS_PER_PHASE):
            sizes = (min(phase.input, max_tokens), min(output, max_tokens))
            took = self._run_job(count, *sizes, images=images, greedy=number % 2 == 1)
            seconds -= took
            growth = min(8, seconds / took, max(1, job_seconds / took))
            if growth < 0.5:
                return
            if phase.grows_output:
                output = min(max_tokens, max(phase.output, round(output * growth)))
            else:
                count = min(_MAX_REQUESTS, max(1, round(count * growth)))

    def _run_job(
        self, count: int, input_tokens: int, output: int, *, images: bool, greedy: bool = False
    ) -> float:
        """Run a job of `count` requests, and return its running time in seconds."""
        lines = (self._line(n, input_tokens, output, images, greedy) for n in range(count))
        content = ContentFile("\n".join(lines).encode())
        file = save_upload(self._key.tenant, content, filename="calibration.jsonl")
        endpoint = Job.Endpoint.COMPLETIONS if output else endpoints_of(self._revision)[0]
        endpoint = Job.Endpoint.CHAT if images else endpoint
        window = _POOL_WINDOW if self._is_pooled() else "24h"
        job = submit_job(self._key, Submission(file.public_id, endpoint, window))
        try:
            job = self._wait_for(job)
        except BaseException:
            cancel_job(job.pk)
            raise
        finally:
            # These predictions predate the speed model, so their errors would widen every bound.
            job.predictions.all().delete()
        for stored in filter(None, (file, job.output_file, job.error_file)):
            delete_file(job.tenant, stored.public_id)
        if not (job.answered_requests and job.in_progress_at and job.finalizing_at):
            cause = job.errors[0]["message"] if job.errors else ", ".join(job.errors_by_code)
            raise DomainError(f"The calibration job {job} was not answered: {cause}")
        return (job.finalizing_at - job.in_progress_at).total_seconds()

    def _line(self, number: int, input_tokens: int, output: int, images: bool, greedy: bool) -> str:
        def prompt() -> list[int]:
            return random.choices(_TOKEN_IDS, k=input_tokens)  # Never in the prefix cache.

        def text() -> str:
            return " ".join(random.choices(string.ascii_lowercase, k=input_tokens // 2))

        body: dict[str, object] = {"model": self._revision.served_model.name}
        if output:
            body["messages" if images else "prompt"] = [_image_message()] if images else prompt()
            body |= {"max_tokens": output, "ignore_eos": True, "temperature": 0 if greedy else 1}
        elif self._revision.scores_pairs:  # It takes no token ids.
            query, *documents = (text() for _ in range(1 + _INPUTS_PER_LINE))
            body |= {"query": query, "documents": documents, "truncate_prompt_tokens": input_tokens}
        else:
            body["input"] = [prompt() for _ in range(_INPUTS_PER_LINE)]
        return json.dumps({"custom_id": str(number), "body": body})

    def _wait_for(self, job: Job) -> Job:
        seen_at = time.monotonic()
        while Job.objects.filter(pk=job.pk, status__in=Job.ACTIVE).exists():
            if ready_workers().filter(revision=self._revision).exists() or self._is_pooled():
                seen_at = time.monotonic()
            elif time.monotonic() > seen_at + _NO_WORKER_SECONDS:
                raise DomainError("The workers have gone: start one, then calibrate again.")
            time.sleep(0.2)
        return get_job(job.tenant, job.public_id)


def _fits_an_image(revision: ModelRevision) -> bool:
    if not (vision := revision.vision) or Job.Endpoint.CHAT not in endpoints_of(revision):
        return False
    tokens = vision.tokens(*_IMAGE_SIZE) if vision.is_exact else _USUAL_IMAGE_TOKENS
    return tokens <= revision.context_length // 2


def _image_message() -> dict[str, object]:
    """An image of a random colour, which is in no cache."""
    Image.new("RGB", _IMAGE_SIZE, random.getrandbits(24)).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def _own_tenant() -> Tenant:
    """Calibration's tenant. It is not found by name, which a customer's tenant could have."""
    use = Tenant.InternalUse.CALIBRATION
    if tenant := Tenant.objects.filter(internal_use=use).first():
        return tenant
    is_taken = Tenant.objects.filter(name=TENANT).exists()
    name = f"{TENANT}-{uuid.uuid4().hex[:8]}" if is_taken else TENANT
    return tenants.create_tenant(name, internal_use=use)


def _funded_key() -> ApiKey:
    tenant = _own_tenant()
    if (missing := _CREDIT - tenant.wallet.available_micro_usd) > 0:
        ledger.credit(tenant.pk, missing, source=f"calibration:{uuid.uuid4()}", memo="Calibration")
    if not tenant.keys.exists():
        tenants.issue_key(tenant, name="never shown")
    return tenant.keys.earliest("pk")
