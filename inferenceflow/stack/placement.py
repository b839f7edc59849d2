"""Which GPUs each worker gets, and the context length that fits them. No I/O.

Each worker gets the fewest GPUs that hold its model with a useful context, and the GPUs that are
left over get more workers: replicas give more throughput than a larger tensor parallel size.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec

from inferenceflow.stack.gpus import divide_gpus
from inferenceflow.stack.options import StackOptions
from providers import fit
from providers.fit import ModelSize
from providers.gpus import MIN_COMPUTE_CAPABILITY
from workers.nvidia import Gpu
from workers.vllm_flags import VllmFlags

USEFUL_CONTEXT = 8192  # A model is split over more GPUs rather than given less.
SHORTEST_CONTEXT = 2048  # With less than this, a model counts as not fitting.
_VLLM_SHARE = 0.92  # Of a GPU's memory. vLLM does not start unless that much is free.
_CUDA_GB = 0.5  # The CUDA context, which vLLM already holds when it measures free memory.
_BUSY_SHARE = 0.25  # Of a GPU's memory. Other programs hold more only if they compute on it.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFacts:
    """What placement needs to know about a model. A model of unknown size fits anywhere."""

    config: Mapping[str, Any] = field(default_factory=dict)
    context_length: int | None = None  # As registered, or else the default for a new model.
    is_registered: bool = False


@dataclass(frozen=True, slots=True)
class Placement:
    """The workers and the context length chosen for one model."""

    workers: list[StackOptions]  # Each with its own GPUs and engine arguments.
    context_length: int | None
    misfit: str | None = None  # Why the model does not fit, and what to do.
    may_fit: bool = False  # `misfit` is uncertain, so the workers are started anyway.
    is_measured: bool = False  # The memory of its GPUs is known.


@dataclass(frozen=True)
class Demand:
    """A model to place, with the operator's options for it."""

    options: StackOptions
    facts: ModelFacts

    @cached_property
    def flags(self) -> VllmFlags:
        return VllmFlags.of(self.options.engine_args)

    @cached_property
    def size(self) -> ModelSize | None:
        config = dict(self.facts.config)
        if method := self.flags.quantization:  # vLLM can quantise as it loads.
            bits = {"bits": 4} if method == "bitsandbytes" else {}
            config.setdefault("quantization_config", {"quant_method": method, **bits})
        size = ModelSize.from_config(config)
        if size and str(self.flags.kv_cache_dtype).startswith("fp8"):
            return msgspec.structs.replace(size, kv_bytes_per_token=size.kv_bytes_per_token // 2)
        return size

    @property
    def workers(self) -> int:
        """The minimum number of workers."""
        return 1 if self.options.workers is None else self.options.workers

    @property
    def contexts(self) -> list[int]:
        """The candidate context lengths, longest first."""
        longest = self.options.context_length or self.facts.context_length
        if not longest:
            return []
        if self.options.context_length or self.facts.is_registered:
            return [longest]
        return [longest, *_shorter_contexts(longest)]

    def fits(self, context_length: int, vram_gb: float, gpu_count: int, share: float) -> bool:
        return not self.size or fit.fits(self.size, context_length, vram_gb, gpu_count, share)

    def gpus_of_one_copy(self, gpu_count: int) -> int:
        """How many GPUs hold one copy of the weights.

        Each data parallel rank holds a whole dense model, but the ranks split a model's experts.
        """
        copies = 1 if fit.has_experts(self.facts.config) else self.flags.data_parallel_size or 1
        return max(1, gpu_count // max(1, copies))

    def splits_over(self, gpu_count: int) -> bool:
        return fit.splits_evenly(self.facts.config, gpu_count)


def place(
    demands: Sequence[Demand], visible: Sequence[str], gpus: Mapping[str, Gpu]
) -> list[Placement]:
    """Return a placement for each model. `gpus` holds the GPUs that report their memory."""
    # A model that does not fit even alone takes no GPU, or the others would seem not to fit too.
    alone = [_best_placements([each], visible, gpus)[0] for each in demands]
    excluded = [bool(each.misfit) and not each.may_fit for each in alone]
    rest = [each for each, out in zip(demands, excluded, strict=True) if not out]
    together = iter(_best_placements(rest, visible, gpus))
    return [each if out else next(together) for each, out in zip(alone, excluded, strict=True)]


def _best_placements(
    demands: Sequence[Demand], visible: Sequence[str], gpus: Mapping[str, Gpu]
) -> list[Placement]:
    """Try each pool of GPUs, and return the placements with the best score."""
    named = {name for each in demands for name in each.options.gpus}
    usable = [name for name in visible if not (name in gpus and is_too_old(gpus[name]))] or visible
    spare = [name for name in usable if name not in named] or usable
    # A worker must get as many GPUs as its own arguments ask for, even small or busy ones.
    stated = [each.flags.gpu_count(len(spare)) or 0 for each in demands if not each.options.gpus]
    fewest = min(max(stated, default=0), len(spare))
    pools = (pool for pool in _pools(spare, gpus) if len(pool) >= fewest)

    def score(placements: list[Placement]) -> tuple[int, ...]:
        used = [name for each in placements for worker in each.workers for name in worker.gpus]
        return (
            -sum(bool(each.misfit) for each in placements),
            len(set(used)) - len(used),
            -sum(is_busy(gpus[name]) for name in used if name in gpus),
            sum(len(each.workers) for each in placements),
            sum(each.context_length or 0 for each in placements),
        )

    return max((_place_on(pool, demands, gpus) for pool in pools), key=score)


def is_too_old(gpu: Gpu) -> bool:
    return gpu.capability is not None and gpu.capability < MIN_COMPUTE_CAPABILITY


def is_busy(gpu: Gpu) -> bool:
    return gpu.total_gb - gpu.free_gb > _BUSY_SHARE * gpu.total_gb


def _pools(spare: Sequence[str], gpus: Mapping[str, Gpu]) -> Iterator[Sequence[str]]:
    """Yield candidate sets of GPUs: all of them, then subsets without the smaller or busy ones."""
    yield spare
    known = [name for name in spare if name in gpus]
    for names in (known, [name for name in known if not is_busy(gpus[name])]):
        for least_gb in sorted({gpus[name].total_gb for name in names}):
            yield [name for name in names if gpus[name].total_gb >= least_gb]


def _place_on(
    pool: Sequence[str], demands: Sequence[Demand], gpus: Mapping[str, Gpu]
) -> list[Placement]:
    from_pool = iter(_divide(pool, [each for each in demands if not each.options.gpus], gpus))
    groups = [_own_gpus(each) if each.options.gpus else next(from_pool) for each in demands]
    users = Counter(name for workers in groups for group in workers for name in group)
    return [
        _configure(each, workers, gpus, users)
        for each, workers in zip(demands, groups, strict=True)
    ]


def _own_gpus(demand: Demand) -> list[Sequence[str]]:
    groups = divide_gpus(demand.options.gpus, demand.workers)
    return [group[: demand.flags.gpu_count(len(group))] for group in groups]


def _divide(
    pool: Sequence[str], demands: Sequence[Demand], gpus: Mapping[str, Gpu]
) -> list[list[Sequence[str]]]:
    """Return each model's GPU groups, one for each worker. With too few GPUs, workers share."""
    if not pool:
        return [[()] * each.workers for each in demands]
    widths = [_gpus_per_worker(each, pool, gpus) for each in demands]
    counts = [each.workers for each in demands]
    left = len(pool) - sum(width * count for width, count in zip(widths, counts, strict=True))
    growing = [index for index, each in enumerate(demands) if each.options.workers is None]
    for index in growing * len(pool):
        if widths[index] <= left:
            counts[index] += 1
            left -= widths[index]
    names = itertools.cycle(pool)
    return [
        [tuple(itertools.islice(names, width)) for _ in range(count)]
        for width, count in zip(widths, counts, strict=True)
    ]


def _gpus_per_worker(demand: Demand, pool: Sequence[str], gpus: Mapping[str, Gpu]) -> int:
    """Return the smallest tensor parallel size that fits, or else the largest possible."""
    if stated := demand.flags.gpu_count(len(pool)):
        return min(stated, len(pool))
    if not (demand.contexts and all(name in gpus for name in pool)):
        return 1
    most = max(1, len(pool) // max(1, demand.workers))
    widths = [width for width in range(1, most + 1) if demand.splits_over(width)]
    vram_gb = min(gpus[name].total_gb for name in pool)
    share = _planned_share(demand, _free_share([gpus[name] for name in pool]))
    useful = min(n for n in demand.contexts if n >= min(USEFUL_CONTEXT, demand.contexts[0]))
    fitting = (
        width
        for context in (useful, demand.contexts[-1])
        for width in widths
        if demand.fits(context, vram_gb, width, share)
    )
    return next(fitting, widths[-1])


def _configure(
    demand: Demand, groups: Sequence[Sequence[str]], gpus: Mapping[str, Gpu], users: Counter[str]
) -> Placement:
    too_few = _too_few_gpus(demand, groups)  # Not fatal: other machines may add their GPUs.
    workers, contexts, misfit = [], demand.contexts, too_few
    for group in groups:
        known = [gpus[name] for name in group if name in gpus]
        engines = max((users[name] for name in group), default=1)
        share = _free_share(known)
        share = share if engines == 1 else min(share, fit.USABLE_SHARE) / engines
        workers.append(_worker(demand, group, share))
        if known and contexts and not misfit:
            width = demand.gpus_of_one_copy(len(group))
            capacity = min(gpu.total_gb for gpu in known), width, _planned_share(demand, share)
            fitting = [each for each in contexts if demand.fits(each, *capacity)]
            misfit = None if fitting else _misfit(demand, *capacity, is_shared=engines > 1)
            contexts = fitting or contexts[-1:]
    # The estimate ignores these flags, and a registered model may have run here before.
    flags = demand.flags
    tuned = flags.sets_memory or flags.cpu_offload_gb or flags.quantization or flags.device_ids
    has_run = demand.facts.is_registered and not demand.options.context_length
    uneven = _uneven_split(demand, groups)
    return Placement(
        workers,
        next(iter(contexts), None),
        misfit=uneven or misfit,
        may_fit=bool(tuned or has_run or too_few) and not uneven,
        is_measured=all(name in gpus for group in groups for name in group),
    )


def _worker(demand: Demand, group: Sequence[str], share: float) -> StackOptions:
    """Build a worker's options. By default vLLM takes one GPU, and nearly all of its memory."""
    arguments = list(demand.options.engine_args)
    if len(group) > 1 and not demand.flags.gpu_count(len(group)):
        arguments.append(f"--tensor-parallel-size={len(group)}")
    if share < _VLLM_SHARE and not demand.flags.sets_memory:
        arguments.append(f"--gpu-memory-utilization={share:.3g}")
    return replace(demand.options, gpus=tuple(group), engine_args=tuple(arguments))


def _free_share(gpus: Sequence[Gpu]) -> float:
    """Return the fraction of memory that is free on every GPU, after small users like a display.

    A busy GPU counts as free: it is often held by a worker that is about to exit.
    """
    shares = [(gpu.free_gb - _CUDA_GB) / gpu.total_gb for gpu in gpus if not is_busy(gpu)]
    return min([_VLLM_SHARE, *(math.floor(100 * share) / 100 for share in shares)])


def _planned_share(demand: Demand, share: float) -> float:
    return demand.flags.gpu_memory_utilization or min(share, fit.USABLE_SHARE)


def _shorter_contexts(context_length: int) -> list[int]:
    """Return shorter contexts: powers of two, whose wide steps absorb the estimate's error."""
    powers = (2**power for power in reversed(range(context_length.bit_length())))
    return [each for each in powers if SHORTEST_CONTEXT <= each < context_length]


def _misfit(demand: Demand, vram_gb: float, count: int, share: float, *, is_shared: bool) -> str:
    context = demand.contexts[-1]
    needed_gb = fit.needed_gb(demand.size, context, count) if demand.size else 0
    shorter = (n for n in _shorter_contexts(context) if demand.fits(n, vram_gb, count, share))
    if fitting := next(shorter, None):
        advice = f"give --context-length {fitting}"
    elif is_shared:
        advice = "run fewer workers, or give each its own --gpus or --gpu-memory-utilization"
    elif demand.workers > 1 or demand.options.gpus or demand.flags.gpu_count(count):
        advice = "give each worker more GPUs, or choose a smaller or quantised model"
    else:
        advice = "choose a smaller or quantised model, or a machine with more GPU memory"
    fraction = f"{share:.0%} of " if share < fit.USABLE_SHARE else ""
    return (
        f"with a context of {context:,} tokens it needs about {needed_gb:.1f} GB of GPU memory,"
        f" and a worker has {fraction}{count} x {vram_gb:.3g} GB; {advice}"
    )


def _too_few_gpus(demand: Demand, groups: Sequence[Sequence[str]]) -> str | None:
    width = min(map(len, groups), default=0)
    if not 0 < width < (stated := demand.flags.gpu_count(width) or 0):
        return None
    return f"its arguments ask for {stated} GPUs, and a worker has {width}; lower the parallel size"


def _uneven_split(demand: Demand, groups: Sequence[Sequence[str]]) -> str | None:
    width = max(map(len, groups), default=1)
    if width < 2 or demand.flags.gpu_count(width) or demand.splits_over(width):
        return None
    fewer = max(count for count in range(1, width) if demand.splits_over(count))
    return (
        f"its attention heads and layers cannot be divided among {width} GPUs;"
        f" give each worker {fewer} in --gpus"
    )
