"""Checks of each model: access to it, its parsers, its fit and its context length."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
from huggingface_hub import constants, try_to_load_from_cache

from billing.errors import DomainError
from inferenceflow.cli.doctor.checks import Check, Status
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.fitting import Registration, describe, facts_of, registration_of
from inferenceflow.stack.gpu_assignment import models_of, place_models
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.placement import ModelFacts, Placement
from providers.fit import GB, ModelSize
from scheduling.catalog.sources import ModelSnapshot, fetch_snapshot, is_folder

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_CPU_KV_CACHE_GB = 2  # The worker's default.


def check_models(
    options: StackOptions, registered: Mapping[str, Registration]
) -> Iterator[tuple[str, list[Check]]]:
    """Yield each model's name and checks, using the placement that `up` would choose."""
    checks: dict[Model, list[Check]] = {}
    snapshots: dict[Model, ModelSnapshot] = {}
    facts: dict[Model, ModelFacts] = {}
    for model in models_of(options):
        found = registration_of(model, registered)
        try:
            snapshot = found.snapshot() if found else fetch_snapshot(model.source, None)
            facts[model], snapshots[model] = facts_of(snapshot, found), snapshot
            checks[model] = [_access(snapshot), _parsers(snapshot)]
        except DomainError as error:
            checks[model] = [Check(Status.FAILED, "Access", str(error))]
    try:
        placements = place_models(options, facts)
    except StackError as error:
        for model in checks:
            yield model.name, [*checks[model], Check(Status.FAILED, "Fit", str(error))]
        return
    for model, placement in placements.items():
        if model in snapshots:
            checks[model] += _fit(snapshots[model], facts[model], placement)
        yield model.name, checks[model]


def _access(snapshot: ModelSnapshot) -> Check:
    """Check for weights and disk space. Reading the snapshot has already proved access."""
    repository = snapshot.repository
    weights = sorted(name for name in snapshot.filenames if name.endswith(_WEIGHTS))
    if not weights:
        return Check(Status.WARNING, "Access", f"{repository} has no file of weights.")
    if is_folder(repository):
        return Check(Status.OK, "Access", f"the folder {repository}")
    text = f"revision {snapshot.revision[:12]} can be downloaded"
    size = ModelSize.from_config(snapshot.config)
    cached = (try_to_load_from_cache(repository, n, revision=snapshot.revision) for n in weights)
    cache = Path(constants.HF_HUB_CACHE)  # It exists, since it now holds the small files.
    if size and not any(cached) and (free := shutil.disk_usage(cache).free) < size.weights_bytes:
        text += f", but {cache} has only {free / GB:.1f} GB free: free more, or set HF_HOME."
        return Check(Status.WARNING, "Access", text)
    return Check(Status.OK, "Access", text)


def _parsers(snapshot: ModelSnapshot) -> Check:
    if snapshot.embedding_size:
        return Check(Status.OK, "Parsers", "none, since it gives embeddings")
    if snapshot.scores_pairs:
        return Check(Status.OK, "Parsers", "none, since it is a reranker")
    try:
        return Check(Status.OK, "Parsers", str(snapshot.traits))
    except DomainError as error:
        return Check(Status.FAILED, "Parsers", str(error))


def _fit(snapshot: ModelSnapshot, facts: ModelFacts, placement: Placement) -> Iterator[Check]:
    size = ModelSize.from_config(facts.config)
    if placement.misfit:
        status, verb = (Status.WARNING, "may") if placement.may_fit else (Status.FAILED, "does")
        yield Check(status, "Fit", f"It {verb} not fit: {placement.misfit}.")
        return
    if not placement.workers:
        yield Check(Status.OK, "Fit", "no worker on this machine")
    elif not placement.workers[0].gpus:
        yield _fit_on_cpu(size, len(placement.workers))
    elif size and placement.is_measured:
        weights = f"about {size.weights_bytes / GB:.1f} GB of weights"
        yield Check(Status.OK, "Fit", f"{describe(placement)}; {weights}")
    else:
        unknown = "the GPU's memory is unknown" if size else "its config does not give its size"
        yield Check(Status.WARNING, "Fit", f"{describe(placement)}, unchecked: {unknown}.")
    if placement.context_length:
        yield _context(placement.context_length, snapshot.context_length, facts)


def _fit_on_cpu(size: ModelSize | None, workers: int) -> Check:
    if not size:
        return Check(Status.WARNING, "Fit", "Unchecked: its config does not give its size.")
    needed_gb = workers * (2 * size.weights_bytes / GB + _CPU_KV_CACHE_GB)  # At 32 bits.
    text = f"about {needed_gb:.1f} GB of RAM, on the CPU"
    if needed_gb * GB > psutil.virtual_memory().total:
        text = f"It does not fit: it needs {text}; choose a smaller model."
        return Check(Status.FAILED, "Fit", text)
    return Check(Status.OK, "Fit", text)


def _context(tokens: int, native: int | None, facts: ModelFacts) -> Check:
    text = f"{tokens:,} tokens"
    if facts.is_registered and tokens == facts.context_length:
        text += ", as registered"
    if native and tokens > native:
        text += f", but the model states {native:,}: vLLM needs arguments that stretch it."
        return Check(Status.WARNING, "Context", text)
    text += f" (the model's own is {native:,})" if native else ""
    return Check(Status.OK, "Context", text)
