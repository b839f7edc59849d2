"""The stack's own GPU workers: the name, the model, the GPUs and the arguments of each."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpus import check_present, divide_gpus, visible_gpus
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.placement import Demand, ModelFacts, Placement, place
from inferenceflow.stack.pool_placement import place_pool
from workers.nvidia import Gpu, measure_gpus

NAME_PREFIX = "local-"


@dataclass(frozen=True, slots=True)
class LocalWorker:
    name: str
    model: Model
    options: StackOptions  # With this worker's own GPUs and engine arguments.


GpuAssignment = dict[Model, list[LocalWorker]]


def assign_gpus(options: StackOptions) -> GpuAssignment:
    """Assign GPUs on the assumption that every model fits on one. Reads no model files."""
    return name_workers(place_models(options))


def models_of(options: StackOptions) -> dict[Model, StackOptions]:
    if options.pool and any(each.workers is not None or each.gpus for each in options.models):
        raise StackError(
            "A pool's models share its workers: give no --workers, and --gpus before any --model."
        )
    asked = options.by_model()
    models = [Model.of(each.model or "") for each in asked]
    for name, count in Counter(model.name for model in models).items():
        if count > 1:
            raise StackError(f"The model {name} is given twice; give it once, with --workers.")
    return dict(zip(models, asked, strict=True))


def place_models(
    options: StackOptions, facts: Mapping[Model, ModelFacts] | None = None
) -> dict[Model, Placement]:
    """Place each model's workers. Given `facts`, measure the GPUs and fit the models to them."""
    asked = models_of(options)
    demands = [Demand(asked[model], (facts or {}).get(model, ModelFacts())) for model in asked]
    if options.engine != "vllm":
        return dict(zip(asked, map(_place_simulated, demands), strict=True))
    visible = visible_gpus() if any(each.workers for each in demands) else []
    named = [gpu for each in demands for gpu in each.options.gpus]
    check_present(named, visible)
    gpus: Mapping[str, Gpu] = measure_gpus([*visible, *named]) if facts and visible else {}
    placements = (place_pool if options.pool else place)(demands, visible, gpus)
    return dict(zip(asked, placements, strict=True))


def _place_simulated(demand: Demand) -> Placement:
    groups = divide_gpus(demand.options.gpus, demand.workers)
    workers = [replace(demand.options, gpus=tuple(group)) for group in groups]
    return Placement(workers, demand.options.context_length)


def name_workers(placements: Mapping[Model, Placement]) -> GpuAssignment:
    """Number the workers. In a pool, each of them is listed under every model."""
    assignment: GpuAssignment = {}
    for given, placement in placements.items():
        model = replace(given, context_length=placement.context_length)
        is_pooled = any(options.pool for options in placement.workers)
        first = 1 if is_pooled else 1 + sum(map(len, assignment.values()))
        assignment[model] = [
            LocalWorker(f"{NAME_PREFIX}{number}", model, options)
            for number, options in enumerate(placement.workers, start=first)
        ]
    return assignment


def by_name(assignment: GpuAssignment) -> dict[str, list[LocalWorker]]:
    """Each worker as it is with each of its models: one, unless it is pooled."""
    workers: dict[str, list[LocalWorker]] = {}
    for worker in itertools.chain(*assignment.values()):
        workers.setdefault(worker.name, []).append(worker)
    return workers
