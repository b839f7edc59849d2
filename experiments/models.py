import secrets
from functools import cached_property

import msgspec
from django.db import models
from django.utils import timezone

from billing.models import Tenant
from billing.money import format_usd
from experiments.records.corpus import Corpus
from experiments.records.proposal import SHORT_DIGEST
from experiments.records.recording import Recording
from providers.models import Instance
from scheduling.models import Job, ModelRevision, ServedModel, StoredFile


def new_idempotency_key() -> str:
    return f"experiment-{secrets.token_hex(16)}"


class Approval(models.Model):
    """An operator's consent to one rental of one exact proposal."""

    digest = models.CharField(max_length=64)
    proposal = models.JSONField()
    approved_by = models.CharField(max_length=200)
    approved_at = models.DateTimeField(default=timezone.now)
    instance = models.OneToOneField(Instance, models.PROTECT, null=True, related_name="+")

    def __str__(self) -> str:
        return self.digest[:SHORT_DIGEST]


class Run(models.Model):
    """One corpus run under one slot policy, guarded by its served model's experiment lock."""

    class Policy(models.TextChoices):
        SEQUENTIAL = "sequential"
        FIXED = "fixed"
        ADAPTIVE = "adaptive"

    # The plan: all of it is stored before anything is changed or submitted.
    name = models.CharField(max_length=100, unique=True)
    policy = models.CharField(max_length=20, choices=Policy)
    slots = models.PositiveIntegerField(null=True)  # Of each worker. Null if adaptive.
    corpus_fields = models.JSONField()
    corpus_digest = models.CharField(max_length=64)
    # Each run has its own tenant, and so cache salt: none finds another's prompts in the cache.
    tenant = models.OneToOneField(Tenant, models.PROTECT, related_name="+")
    input_file = models.ForeignKey(StoredFile, models.PROTECT, related_name="+")
    idempotency_key = models.CharField(max_length=64, default=new_idempotency_key)
    revision = models.ForeignKey(ModelRevision, models.PROTECT, related_name="+")
    engine = models.CharField(max_length=200)
    hardware = models.CharField(max_length=200)
    workers = models.JSONField()  # Worker names.
    instance = models.ForeignKey(Instance, models.PROTECT, null=True, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)

    # The served model's settings from before. Null unless they are still to be restored.
    settings_before = models.JSONField(null=True)
    sittings = models.JSONField(default=list)  # The Unix time at which each session began.
    policy_faults = models.JSONField(default=list)

    finished_at = models.DateTimeField(null=True)
    # A copy of the run's traces and samples, since the originals are pruned.
    recording_json = models.TextField(blank=True)

    def __str__(self) -> str:
        return self.name

    @property
    def served_model(self) -> ServedModel:
        """The run's served model, read afresh from the database."""
        return ServedModel.objects.get(revisions=self.revision_id)

    @property
    def job(self) -> Job | None:
        """The run's job, read afresh by idempotency key, so that no crash can lose the link."""
        jobs = Job.objects.filter(tenant=self.tenant_id, idempotency_key=self.idempotency_key)
        return jobs.select_related("hold").first()

    @property
    def corpus(self) -> Corpus:
        return Corpus(**self.corpus_fields)

    @cached_property
    def recording(self) -> Recording:
        return msgspec.json.decode(self.recording_json, type=Recording)

    @property
    def is_simulated(self) -> bool:
        return self.engine == "simulated"

    @property
    def policy_label(self) -> str:
        return f"fixed at {self.slots}" if self.policy == self.Policy.FIXED else self.policy

    @property
    def engine_label(self) -> str:
        return "the simulated engine" if self.is_simulated else f"the {self.engine} engine"

    @property
    def setting_label(self) -> str:
        count = len(self.workers)
        workers = f"{count} worker{'s' * (count != 1)}"
        return f"{self.revision} on {self.engine_label}, {workers} ({self.hardware})"


class Invoice(models.Model):
    """The whole bill for a run's machine, as an operator attests it. The latest one counts."""

    run = models.ForeignKey(Run, models.PROTECT, related_name="invoices")
    total_micro_usd = models.PositiveBigIntegerField()
    paid_seconds = models.FloatField()
    attested_by = models.CharField(max_length=200)
    attested_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"{format_usd(self.total_micro_usd)} for {self.run}"
