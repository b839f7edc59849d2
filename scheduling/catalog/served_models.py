"""Look up and register served models."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import msgspec
from django.db import transaction
from django.db.models import QuerySet

from billing import rates
from billing.errors import DomainError, NotFoundError
from billing.models import Rate
from billing.pricing import Price
from scheduling.catalog.adapters import is_adapter, register_adapter
from scheduling.catalog.sources import ModelSnapshot, fetch_snapshot, is_folder
from scheduling.locks import Lock, lock
from scheduling.models import Job, ModelRevision, ServedModel, TokenizerFiles
from scheduling.models.catalog import base_models
from scheduling.prompts.jinja import compile_template
from scheduling.prompts.tokenizer import Tokenizer
from workers.messages import MODEL_NAME

MIN_CONTEXT, MAX_CONTEXT = 2, 2**24 - 1  # The least is a token of input and one of output.
DEFAULT_MAX_OUTPUT = 4096


def offered_models() -> QuerySet[ServedModel]:
    return ServedModel.objects.filter(accepts_jobs=True)


def get_model(name: str) -> ServedModel:
    model = offered_models().filter(name=name).first() if MODEL_NAME.fullmatch(name) else None
    if model is None:
        raise NotFoundError(unknown_model_message(name), code="model_not_found", param="model")
    return model


def unknown_model_message(name: str) -> str:
    known = ", ".join(offered_models().values_list("name", flat=True)) or "none yet"
    return f"The model {name!r:.200} is not served here. The served models are: {known}."


def workerless_model_message(name: str) -> str:
    """Why no worker may join under this name."""
    if base := base_models().filter(adapters__name=name).first():
        return f"{name} is an adapter, which the workers of {base} run: start one of those."
    return unknown_model_message(name)


def endpoints_of(revision: ModelRevision) -> list[str]:
    if revision.embedding_size:
        return [Job.Endpoint.EMBEDDINGS]
    if revision.scores_pairs:
        return [Job.Endpoint.RERANK, Job.Endpoint.SCORE]
    with_template = TokenizerFiles.objects.filter(pk=revision.pk, chat_templates__has_key="default")
    if not revision.traits.renderer.uses_template or with_template.exists():
        return [Job.Endpoint.CHAT, Job.Endpoint.RESPONSES, Job.Endpoint.COMPLETIONS]
    return [Job.Endpoint.COMPLETIONS]


def register_model(
    source: str,
    *,
    name: str | None = None,
    revision: str | None = None,
    tokenizer_revision: str | None = None,
    context_length: int | None = None,
    default_output_limit: int | None = None,
    tiers: Mapping[timedelta, Price] | None = None,
    thinking: bool | None = None,
    base: str | None = None,
) -> ServedModel:
    """Serve a Hugging Face model or a folder under a name. Only new jobs see a change."""
    name = name or (Path(source).expanduser().resolve().name if is_folder(source) else source)
    if not MODEL_NAME.fullmatch(name):
        raise DomainError(f"{name!r} cannot name a model: use letters, digits and . _ : / -")
    weights = fetch_snapshot(source, revision)
    if is_adapter(weights):
        if tokenizer_revision or context_length:
            raise DomainError("An adapter has its base's tokenizer and context: leave those out.")
        return register_adapter(
            weights,
            name,
            base=base,
            default_output_limit=default_output_limit,
            tiers=tiers,
            thinking=thinking,
        )
    if base:
        raise DomainError(f"{source} is not a LoRA adapter in PEFT's format: leave out --base.")
    if (
        weights.architecture.endswith(("Classification", "RewardModel"))
        and not weights.scores_pairs
    ):
        raise DomainError(
            f"{source} is a {weights.architecture}, which gives scores for labels or tokens: "
            "choose a model that writes text, gives embeddings, or reranks with one label."
        )
    tokenizer = fetch_snapshot(source, tokenizer_revision) if tokenizer_revision else weights
    _check_tokenizer(tokenizer)
    context_length = _context_length(weights, context_length)
    if default_output_limit is not None and not 0 < default_output_limit < context_length:
        raise DomainError(f"The default output limit is from 1 to {context_length - 1:,} tokens.")

    with transaction.atomic():
        limit = max(1, min(DEFAULT_MAX_OUTPUT, context_length // 4))
        model, _ = ServedModel.objects.get_or_create(
            name=name, defaults={"default_output_limit": limit, "thinks_by_default": False}
        )
        if model.base:
            raise DomainError(f"{name} is the name of an adapter: choose another with --name.")
        lock(Lock.MODEL, model.pk)
        model.default_output_limit = default_output_limit or model.default_output_limit
        if thinking is not None:
            model.thinks_by_default = thinking
        model.save(update_fields=["default_output_limit", "thinks_by_default"])
        _set_current_revision(model, weights, tokenizer, context_length)
        if tiers or not Rate.objects.filter(model_name=name).exists():
            rates.set_rates(name, tiers or rates.DEFAULT_TIERS)
    return model


def _check_tokenizer(snapshot: ModelSnapshot) -> None:
    definition = snapshot.tokenizer
    try:
        Tokenizer(definition)
        for source in snapshot.chat_templates.values():
            compile_template(source)
    except Exception as error:  # `tokenizers` raises bare exceptions.
        message = f"The tokenizer of {snapshot.repository} cannot be loaded: {error!s:.200}."
        raise DomainError(message) from error


def _context_length(weights: ModelSnapshot, wanted: int | None) -> int:
    # It may exceed the model's own, which engine arguments such as RoPE scaling can extend.
    if wanted is not None and not MIN_CONTEXT <= wanted <= MAX_CONTEXT:
        raise DomainError(
            f"The context length is from {MIN_CONTEXT} to {MAX_CONTEXT:,} tokens, not {wanted:,}."
        )
    return wanted or weights.default_context


def _set_current_revision(
    model: ServedModel, weights: ModelSnapshot, tokenizer: ModelSnapshot, context: int
) -> None:
    """Make this revision the model's current one, and store its tokenizer if it is new."""
    revision, created = ModelRevision.objects.update_or_create(
        defaults={
            "model_type": weights.model_type[:100],
            "renderer": tokenizer.renderer,
            "image_rule": msgspec.to_builtins(weights.vision),
        },
        served_model=model,
        repository=weights.repository,
        revision=weights.revision,
        tokenizer_revision=tokenizer.revision,
        context_length=context,
        embedding_size=weights.embedding_size,
        scores_pairs=weights.scores_pairs,
    )
    if created:
        TokenizerFiles.objects.create(
            revision=revision,
            definition=tokenizer.tokenizer,
            chat_templates=tokenizer.chat_templates,
            special_tokens=tokenizer.special_tokens,
        )
    model.revisions.update(is_current=False)
    model.revisions.filter(pk=revision.pk).update(is_current=True)
