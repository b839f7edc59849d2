"""Which GPUs a pool's workers get, and the context length of each model that fits them. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from inferenceflow.stack.placement import Demand, Placement, place
from providers import fit
from workers.nvidia import Gpu


def place_pool(
    demands: Sequence[Demand], visible: Sequence[str], gpus: Mapping[str, Gpu]
) -> list[Placement]:
    """The workers get the GPUs that the largest model needs. A smaller one may use fewer."""

    def size(demand: Demand) -> tuple[int, float]:
        width = len(place([demand], visible, gpus)[0].workers[0].gpus)
        return width, fit.needed_gb(demand.size, 1, 1) if demand.size else 0

    workers = place([max(demands, key=size)], visible, gpus)[0].workers
    chosen = list(dict.fromkeys(name for worker in workers for name in worker.gpus))
    placements = [place([demand], chosen, gpus)[0] for demand in demands]
    return [
        replace(
            placement,
            workers=[
                replace(own, gpus=worker.gpus)
                for own, worker in zip(placement.workers, workers, strict=True)
            ],
        )
        for placement in placements
    ]
