"""Served models, their revisions and tokenizers, and each tenant's share of them."""

import functools

import msgspec
from django.core.validators import MinValueValidator
from django.db import models
from django.db.models import Q
from django.utils import timezone

from billing.models import Tenant
from scheduling.prompts.families import MISTRAL, ModelFiles, Renderer, Thinking, Traits, traits_of
from scheduling.prompts.vision import Vision
from workers.messages import AdapterSpec, ModelSpec


class ServedModel(models.Model):
    """A public model name, which points at its current revision."""

    name = models.CharField(max_length=200, unique=True)
    # Set for a LoRA adapter. It has no workers, lock or model revisions, but uses its base's.
    base = models.ForeignKey(
        "self", models.PROTECT, null=True, editable=False, related_name="adapters"
    )
    has_adapters = models.BooleanField(default=False, db_default=False, editable=False)
    default_output_limit = models.PositiveIntegerField(
        validators=[MinValueValidator(1)], help_text="For requests that set no limit of their own."
    )
    accepts_jobs = models.BooleanField(default=True, help_text="Admitted jobs run on regardless.")
    thinks_by_default = models.BooleanField(
        null=True,
        blank=True,
        help_text="For requests that do not say, if the model can switch. Unknown leaves it to "
        "the chat template.",
    )
    fixed_slots = models.PositiveIntegerField(
        null=True, blank=True, help_text="For every worker, whatever it was started with."
    )
    adaptive_slots = models.BooleanField(
        null=True, blank=True, help_text="Overrides ADAPTIVE_DISPATCH_ENABLED."
    )
    reorders_requests = models.BooleanField(
        default=True, help_text="Run shared prefixes together and long requests first."
    )
    runs_repeats_once = models.BooleanField(
        default=True, help_text="Run a job's equal lines once, if their answer is not random."
    )
    trace_requests = models.BooleanField(default=False, help_text="Record each request's timing.")
    hourly_cost_micro_usd = models.PositiveBigIntegerField(
        "hourly cost of a worker",
        null=True,
        blank=True,
        help_text="In USD, for each worker that is not rented here. Empty for unknown.",
    )
    # The token count that a tenant restarts from after being idle; see `policy.dispatch`.
    virtual_time = models.FloatField(default=0, editable=False, db_column="fair_clock")
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def current_revision(self) -> "ModelRevision":
        return self.loaded_model.revisions.get(is_current=True)

    @property
    def current_adapter(self) -> "Adapter | None":
        return self.adapter_revisions.get(is_current=True) if self.base_id else None

    @property
    def loaded_model(self) -> "ServedModel":
        """The model that workers load in order to serve this one."""
        return self.base or self


def base_models() -> models.QuerySet[ServedModel]:
    """The models that workers load: all but the adapters."""
    return ServedModel.objects.filter(base=None)


class ModelRevision(models.Model):
    """The exact weights, tokenizer and context that a job runs on. Never edited."""

    served_model = models.ForeignKey(ServedModel, models.PROTECT, related_name="revisions")
    repository = models.CharField(max_length=1000)
    revision = models.CharField(max_length=100)
    tokenizer_revision = models.CharField(max_length=100)
    context_length = models.PositiveIntegerField()
    embedding_size = models.PositiveIntegerField(null=True)  # Null unless it gives embeddings.
    scores_pairs = models.BooleanField(default=False, db_default=False)  # A cross-encoder.
    # Empty for a revision that was registered before they were recorded.
    model_type = models.CharField(max_length=100, blank=True, db_default="", default="")
    renderer = models.CharField(max_length=20, blank=True, db_default="", default="")
    image_rule = models.JSONField(null=True)  # A `prompts.vision.Vision`, if it can see.
    is_current = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                name="one_current_revision", fields=["served_model"], condition=Q(is_current=True)
            )
        ]

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision[:12]}"

    @property
    def writes_text(self) -> bool:
        return not (self.embedding_size or self.scores_pairs)

    @property
    def vision(self) -> Vision | None:
        return msgspec.convert(self.image_rule, Vision) if self.image_rule else None

    @property
    def traits(self) -> Traits:
        """The model's family, parsers and chat capabilities."""
        if not self.writes_text:
            return Traits()
        return _stored_traits(self.pk, self.repository, self.model_type, self.renderer)

    @property
    def spec(self) -> ModelSpec:
        traits = self.traits
        has_switch = traits.thinking is Thinking.OPTIONAL and traits.family != MISTRAL.name
        return ModelSpec(
            name=self.served_model.name,
            repository=self.repository,
            revision=self.revision,
            tokenizer_revision=self.tokenizer_revision,
            context_length=self.context_length,
            embedding_size=self.embedding_size,
            scores_pairs=self.scores_pairs,
            sees_images=bool(self.image_rule),
            tool_parser=traits.tool_parser,
            reasoning_parser=traits.reasoning_parser,
            tokenizer_mode="mistral" if traits.is_mistral_format else "auto",
            thinks_unasked=traits.thinks_unasked if has_switch else None,
        )


class Adapter(models.Model):
    """The exact LoRA weights that a job runs with, on a revision of their base. Never edited."""

    served_model = models.ForeignKey(ServedModel, models.PROTECT, related_name="adapter_revisions")
    repository = models.CharField(max_length=1000)
    revision = models.CharField(max_length=100)
    rank = models.PositiveIntegerField()
    is_current = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                name="one_current_adapter", fields=["served_model"], condition=Q(is_current=True)
            )
        ]

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision[:12]}"

    @property
    def spec(self) -> AdapterSpec:
        name = self.served_model.name
        return AdapterSpec(
            id=self.pk, name=name, repository=self.repository, revision=self.revision
        )


class TokenizerFiles(models.Model):
    """A revision's tokenizer, stored so that validation needs no model hub or access token."""

    revision = models.OneToOneField(ModelRevision, models.CASCADE, primary_key=True)
    definition = models.TextField()  # tokenizer.json
    chat_templates = models.JSONField()  # By name: "default", and sometimes "tool_use".
    special_tokens = models.JSONField()

    def __str__(self) -> str:
        return f"Tokenizer of {self.revision}"


@functools.lru_cache(maxsize=256)
def _stored_traits(revision_id: int, repository: str, model_type: str, renderer: str) -> Traits:
    """Derive a revision's traits. They are not saved, so updates to the family table reach it."""
    files = TokenizerFiles.objects.get(pk=revision_id)
    return traits_of(
        ModelFiles(
            repository=repository,
            model_type=model_type,
            renderer=Renderer(renderer) if renderer else None,
            templates=files.chat_templates,
            special_tokens=files.special_tokens,
            tokenizer=files.definition,
        )
    )


class Share(models.Model):
    """A tenant's virtual token counter (VTC) on a served model, in weighted tokens."""

    served_model = models.ForeignKey(ServedModel, models.CASCADE, related_name="+")
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    served = models.FloatField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(name="one_share", fields=["served_model", "tenant"])]

    def __str__(self) -> str:
        return f"{self.tenant} on {self.served_model}"
