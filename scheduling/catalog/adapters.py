"""Register a LoRA adapter, in PEFT's format, as a served model on its base model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import msgspec
from django.db import transaction
from safetensors import SafetensorError, safe_open

from billing import rates
from billing.errors import DomainError
from billing.models import Rate
from billing.pricing import Price
from scheduling.catalog.sources import ModelSnapshot, fetch_file, fetch_registered, is_folder
from scheduling.locks import Lock, lock
from scheduling.models import Adapter, Job, ModelRevision, ServedModel, TokenizerFiles
from scheduling.models.catalog import base_models
from workers.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MAX_ADAPTER_RANK, adapter_digest

_Rank = Annotated[int, msgspec.Meta(ge=1, le=MAX_ADAPTER_RANK)]
# PEFT's options that change what an adapter means, and that vLLM does not implement.
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora"),
)
# Values of `init_lora_weights` with which PEFT changes the base's own weights, at each load.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq")


class _Config(msgspec.Struct):
    r: _Rank
    lora_alpha: float
    target_modules: list[str] | str | None
    bias: str = "none"
    base_model_name_or_path: str | None = None
    rank_pattern: dict[str, _Rank] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class AdapterFiles:
    repository: str
    revision: str
    rank: int
    stated_base: str | None
    input_sizes: set[int]  # What its attention projections take: the base's hidden size.


def is_adapter(snapshot: ModelSnapshot) -> bool:
    """A folder that also holds a whole model, as a merge leaves it, is that model."""
    names = snapshot.filenames
    weights = {name for name in names if name.endswith((".safetensors", ".bin"))}
    is_whole = "config.json" in names and any(n.startswith(("model", "pytorch")) for n in weights)
    return ADAPTER_CONFIG in names and not is_whole


def register_adapter(
    snapshot: ModelSnapshot,
    name: str,
    *,
    base: str | None,
    default_output_limit: int | None,
    tiers: Mapping[timedelta, Price] | None,
    thinking: bool | None,
) -> ServedModel:
    """Serve the adapter under a name. It starts with its base's defaults and rates."""
    files = _read(snapshot)
    base_model = _find_base(name, base, files.stated_base)
    _check_fit(files, base_model.current_revision)
    context = base_model.current_revision.context_length
    if default_output_limit is not None and not 0 < default_output_limit < context:
        raise DomainError(f"The default output limit is from 1 to {context - 1:,} tokens.")
    with transaction.atomic():
        lock(Lock.MODEL, base_model.pk)
        inherited = {
            n: getattr(base_model, n) for n in ("default_output_limit", "thinks_by_default")
        }
        model, _ = ServedModel.objects.get_or_create(
            name=name, defaults={"base": base_model, **inherited}
        )
        if model.base != base_model:
            held_by = f"an adapter of {model.base}" if model.base else "a whole model"
            raise DomainError(f"{name} is the name of {held_by}: choose another with --name.")
        model.default_output_limit = default_output_limit or model.default_output_limit
        model.thinks_by_default = model.thinks_by_default if thinking is None else thinking
        model.save(update_fields=["default_output_limit", "thinks_by_default"])
        ServedModel.objects.filter(pk=base_model.pk).update(has_adapters=True)
        model.adapter_revisions.update(is_current=False)
        Adapter.objects.update_or_create(
            served_model=model,
            repository=files.repository,
            revision=files.revision,
            defaults={"rank": files.rank, "is_current": True},
        )
        if tiers or not Rate.objects.filter(model_name=name).exists():
            of_base = Rate.objects.filter(model_name=base_model.name)
            rates.set_rates(
                name, tiers or {t.window: t.price for t in of_base} or rates.DEFAULT_TIERS
            )
    return model


def adapter_warnings(model: ServedModel) -> Iterator[str]:
    """What the operator should know after registering this adapter, or this base model."""
    if adapter := model.current_adapter:
        own = fetch_registered(adapter.repository, adapter.revision).chat_templates.get("default")
        used = TokenizerFiles.objects.get(pk=model.current_revision.pk).chat_templates
        if own and own.strip() != used.get("default", "").strip():
            yield f"{model} has a chat template of its own, but that of {model.base} is used."
        old = Job.objects.filter(status__in=Job.ACTIVE, adapter__served_model=model)
        if old.filter(adapter__repository=adapter.repository).exclude(
            adapter=adapter
        ).exists() and is_folder(adapter.repository):
            yield (
                "Unfinished jobs need the folder's earlier weights, which only a worker that has "
                "already run them still has: cancel them if they wait."
            )
    elif model.has_adapters and model.revisions.count() > 1:
        names = ", ".join(model.adapters.values_list("name", flat=True))
        yield f"New jobs for its adapters run on this revision too: {names}."


def _read(snapshot: ModelSnapshot) -> AdapterFiles:
    source = snapshot.repository
    config = _read_config(fetch_file(snapshot, ADAPTER_CONFIG), source)
    if ADAPTER_WEIGHTS not in snapshot.filenames:
        raise DomainError(f"{source} has no {ADAPTER_WEIGHTS}: save the adapter in that format.")
    shapes = _read_shapes(fetch_file(snapshot, ADAPTER_WEIGHTS), source)
    if not any(".lora_" in name for name in shapes):
        raise DomainError(f"The {ADAPTER_WEIGHTS} of {source} has no LoRA weights: save it again.")
    attention = ("q_proj.lora_A.weight", "v_proj.lora_A.weight", "qkv_proj.lora_A.weight")
    return AdapterFiles(
        repository=source,
        revision=adapter_digest(Path(source)) if is_folder(source) else snapshot.revision,
        rank=max([config.r, *(config.rank_pattern or {}).values()]),
        stated_base=config.base_model_name_or_path,
        input_sizes={
            n for name, shape in shapes.items() if name.endswith(attention) for n in shape[1:]
        },
    )


def _read_config(path: Path, source: str) -> _Config:
    try:
        fields = json.loads(path.read_bytes())
        if (kind := fields.get("peft_type", "LORA")) != "LORA":
            raise DomainError(f"{source} is a {kind!r:.40} adapter: only LoRA can be served.")
        config = msgspec.convert(fields, _Config)
    except (OSError, ValueError, AttributeError, RecursionError, msgspec.ValidationError) as error:
        message = f"The {ADAPTER_CONFIG} of {source} is not valid ({error!s:.200})."
        raise DomainError(message) from None
    used = [name for name in _UNSUPPORTED if fields.get(name)] + ["bias"] * (config.bias != "none")
    if str(fields.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_STARTS):
        used.append("init_lora_weights")
    if used:
        raise DomainError(
            f"{source} sets `{used[0]}`, which vLLM cannot run as an adapter: merge it into its "
            "base, and register the result."
        )
    return config


def _read_shapes(path: Path, source: str) -> dict[str, list[int]]:
    """The tensors' shapes, from the file's header alone."""
    try:
        with safe_open(path, framework="numpy") as file:
            return {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except (OSError, SafetensorError):
        message = f"The {ADAPTER_WEIGHTS} of {source} is damaged or cut short: copy it again."
        raise DomainError(message) from None


def _find_base(name: str, given: str | None, stated: str | None) -> ServedModel:
    """The base that is given, or that the name already has, or that the adapter states."""
    whole = base_models()
    found = list(whole.filter(name=given) if given else whole.filter(adapters__name=name))
    if stated and not (given or found):
        paths = [stated, str(Path(stated).expanduser().resolve())] if stated.isprintable() else []
        current = whole.filter(revisions__is_current=True, revisions__repository__in=paths)
        found = list(current.filter(name__in=paths) or current or whole.filter(name__in=paths))
    if len(found) == 1:
        return found[0]
    names = ", ".join(model.name for model in found or whole) or "none yet"
    if found or not (given or stated):
        raise DomainError(f"Name the adapter's base model with --base (served: {names}).")
    raise DomainError(
        f"The adapter's base model, {given or stated!r:.200}, is not served: register it first, "
        f"or name it with --base (served: {names})."
    )


def _check_fit(files: AdapterFiles, base: ModelRevision) -> None:
    if not base.writes_text:
        raise DomainError(f"{base.served_model} writes no text, so it cannot have adapters.")
    size = None
    with suppress(DomainError):  # The base's folder may be only on its workers' hosts.
        size = fetch_registered(base.repository, base.revision).hidden_size
    if size and files.input_sizes and size not in files.input_sizes:
        raise DomainError(
            f"{files.repository} is for a model with a hidden size of {min(files.input_sizes):,}, "
            f"and {base.served_model} has {size:,}: name its real base with --base."
        )
