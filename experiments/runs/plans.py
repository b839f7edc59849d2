"""Stores a run's plan, and submits its one job, however often the run is resumed."""

import dataclasses
import itertools
import re
from tempfile import TemporaryFile

from django.conf import settings
from django.core.files import File
from django.db import transaction

from billing import rates, tenants
from billing.errors import ConflictError, DomainError, NotFoundError
from billing.models import Tenant
from billing.money import MICRO_PER_USD
from billing.pricing import Tokens
from experiments.models import Run
from experiments.records.corpus import ENDPOINT, Corpus
from experiments.runs.worker_set import WorkerSet
from scheduling.files.store import save_upload
from scheduling.intake.errors import LineError
from scheduling.intake.submission import Submission, submit_job
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import Job, ModelRevision, StoredFile
from scheduling.prompts.errors import RequestError

COMPLETION_WINDOW = "24h"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_SPARE_MICRO_USD = MICRO_PER_USD // 100  # Holds are rounded up.


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RunPlan:
    """What the operator asked for."""

    name: str
    policy: str
    corpus: Corpus
    slots: int | None = None
    model: str | None = None
    allow_traffic: bool = False

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise DomainError("A run's name has up to 100 letters, digits and . _ -")
        if self.slots and self.policy != Run.Policy.FIXED:
            raise DomainError("--slots goes with --policy fixed alone.")
        if self.corpus.requests > settings.MAX_FILE_LINES:
            raise DomainError(f"A batch has {settings.MAX_FILE_LINES:,} requests at most.")


def get_run(name: str) -> Run:
    run = Run.objects.filter(name=name).first() if _NAME.fullmatch(name) else None
    if run is None:
        raise NotFoundError(f"There is no run {name[:100]!r}: see `experiment list`.")
    return run


def stored_run(plan: RunPlan) -> Run | None:
    run = Run.objects.filter(name=plan.name).first()
    if run is None:
        return None
    model = run.served_model.name
    asked = (plan.policy, plan.corpus, plan.slots or run.slots, plan.model or model)
    if asked != (run.policy, run.corpus, run.slots, model):
        raise ConflictError(
            f"{run} is taken by a run of {model}, {run.policy_label}, with {run.corpus}: give the "
            "same options to resume it, or use a new name."
        )
    return run


@transaction.atomic
def store_run(plan: RunPlan, workers: WorkerSet) -> Run:
    worst = _worst_case(plan.corpus, workers.revision)
    model_name = workers.revision.served_model.name
    worst_cost = max(tier.price.cost(worst) for tier in rates.tiers_of(model_name))
    tenant = tenants.create_tenant(
        f"experiment:{plan.name}",
        credit_micro_usd=worst_cost + _SPARE_MICRO_USD,
        internal_use=Tenant.InternalUse.EXPERIMENT,
    )
    tenants.issue_key(tenant, name="experiment")  # Its secret is kept nowhere.
    return Run.objects.create(
        name=plan.name,
        policy=plan.policy,
        slots=_slots(plan, workers),
        corpus_fields=dataclasses.asdict(plan.corpus),
        corpus_digest=plan.corpus.digest(),
        tenant=tenant,
        input_file=_upload(plan, tenant, model_name),
        revision=workers.revision,
        **workers.identity,
    )


def submit(run: Run) -> Job:
    metadata = {"experiment": run.name}
    submission = Submission(run.input_file.public_id, ENDPOINT, COMPLETION_WINDOW, metadata)
    key = run.tenant.keys.earliest("pk")
    return run.job or submit_job(key, submission, idempotency_key=run.idempotency_key)


def _slots(plan: RunPlan, found: WorkerSet) -> int | None:
    if plan.policy == Run.Policy.FIXED:
        return plan.slots or min(worker.configured_slots for worker in found.workers)
    return 1 if plan.policy == Run.Policy.SEQUENTIAL else None


def _worst_case(corpus: Corpus, revision: ModelRevision) -> Tokens:
    """The corpus's worst-case tokens. A corpus that validation would refuse is refused here."""
    try:
        counter = TokenCounter(revision, ENDPOINT)
    except LineError as error:
        raise DomainError(f"A run needs a chat model. {error}") from None
    bodies, total = corpus.bodies(), Tokens()
    while chunk := list(itertools.islice(bodies, 256)):
        for measured in counter.measure(chunk):
            if isinstance(measured, RequestError):
                raise DomainError(f"The corpus does not suit {revision}. {measured}")
            total += measured.worst
    return total


def _upload(plan: RunPlan, tenant: Tenant, model_name: str) -> StoredFile:
    with TemporaryFile() as spool:
        spool.writelines(plan.corpus.lines(model_name))
        content = File(spool, f"{plan.name}.jsonl")
        content.size = spool.tell()
        return save_upload(tenant, content, filename=f"{plan.name}.jsonl")
