"""The stack's own GPU workers: the name, the model, the GPUs and the arguments of each."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpus import check_present, divide_gpus, visible_gpus
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.placement import Demand, ModelFacts, Placement, place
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
    return dict(zip(asked, place(demands, visible, gpus), strict=True))


def _place_simulated(demand: Demand) -> Placement:
    groups = divide_gpus(demand.options.gpus, demand.workers)
    workers = [replace(demand.options, gpus=tuple(group)) for group in groups]
    return Placement(workers, demand.options.context_length)


def name_workers(placements: Mapping[Model, Placement]) -> GpuAssignment:
    names = (f"{NAME_PREFIX}{number}" for number in itertools.count(1))
    assignment: GpuAssignment = {}
    for given, placement in placements.items():
        model = replace(given, context_length=placement.context_length)
        assignment[model] = [LocalWorker(next(names), model, each) for each in placement.workers]
    return assignment
