"""The stack's own GPU workers: the name, the model, the GPUs and the arguments of each."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpus import (
    check_present,
    share_out,
    visible_gpus,
    with_memory_share,
    with_parallelism,
)
from inferenceflow.stack.options import Model, StackOptions

NAME_PREFIX = "local-"


@dataclass(frozen=True, slots=True)
class LocalWorker:
    name: str
    model: Model
    options: StackOptions  # With this worker's own GPUs and engine arguments.


Lineup = dict[Model, list[LocalWorker]]


def line_up(options: StackOptions) -> Lineup:
    asked = options.by_model()
    models = [Model.of(each.model or "") for each in asked]
    for name, count in Counter(model.name for model in models).items():
        if count > 1:
            raise StackError(f"The model {name} is given twice; give it once, with --workers.")
    names = (f"{NAME_PREFIX}{number}" for number in itertools.count(1))
    placed = _place(asked, is_real=options.engine == "vllm")
    return {
        model: [LocalWorker(next(names), model, next(placed)) for _ in range(each.workers)]
        for model, each in zip(models, asked, strict=True)
    }


def _place(asked: Sequence[StackOptions], *, is_real: bool) -> Iterator[StackOptions]:
    """One for each worker. The GPUs that no model names go to the workers of those naming none."""
    visible = visible_gpus() if is_real and any(each.workers for each in asked) else []
    named = [gpu for each in asked for gpu in each.gpus]
    if is_real:
        check_present(named, visible)
    spare = [gpu for gpu in visible if gpu not in named] or visible
    spare_shares = iter(share_out(spare, sum(each.workers for each in asked if not each.gpus)))
    shares = [
        (each, share or next(spare_shares))
        for each in asked
        for share in share_out(each.gpus, each.workers)
    ]
    users = Counter(gpu for _, share in shares for gpu in share)
    for each, share in shares:
        arguments = each.engine_args
        if is_real:
            arguments = with_parallelism(arguments, share) if each.gpus else arguments
            arguments = with_memory_share(arguments, share, users)
        yield replace(each, gpus=tuple(share), engine_args=arguments)
