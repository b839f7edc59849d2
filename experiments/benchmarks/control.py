"""The control benchmark: the control plane's capacity, billing included, on simulated engines."""

from collections.abc import Callable, Collection
from typing import Any

from experiments.benchmarks import (
    embeddings,
    fleet,
    generated,
    growth,
    image_limits,
    images,
    open_calls,
    singles,
    small_batches,
    throughput,
)
from experiments.benchmarks.harness import connected_stack
from experiments.benchmarks.load import SIMULATED, ControlConfig, Setup
from experiments.benchmarks.passes import time_passes
from experiments.output import Say
from inferenceflow.output.formats import table
from inferenceflow.stack.options import default_model

Figures = dict[str, Any]


def _files(setup: Setup) -> Figures:
    seconds, peaks = growth.by_file_size(setup)
    return {"file_seconds": seconds, "file_peak_megabytes": peaks}


def _passes(setup: Setup) -> Figures:
    model = setup.chat_model("passes")
    queue, tenants = time_passes(setup.stack, model, SIMULATED, setup.config.scale, setup.say)
    return {"queue_pass_seconds": queue, "tenants_pass_seconds": tenants}


# In the order in which they run. The last two may leave a stack unfit for other measurements.
PARTS: dict[str, Callable[[Setup], Figures]] = {
    "throughput": lambda setup: {"throughput": throughput.against_celery(setup)},
    "fleet": lambda setup: {"fleet": fleet.large_fleet(setup)},
    "slow_worker": lambda setup: {"slow_worker": fleet.slow_worker(setup)},
    "embeddings": lambda setup: {"embeddings": embeddings.large_vectors(setup)},
    "small_batches": lambda setup: {"small_batches": small_batches.many_small_batches(setup)},
    "waiting_calls": lambda setup: {"waiting_calls": singles.waiting_calls(setup)},
    "background": lambda setup: {"background": singles.background_responses(setup)},
    "open_calls": lambda setup: {"open_calls": open_calls.many_open_calls(setup)},
    "status": lambda setup: {"status_p95_seconds": growth.status_reads(setup)},
    "files": _files,
    "images": lambda setup: {"images": images.by_image_count(setup)},
    "image_limits": lambda setup: {"image_limits": image_limits.time_refusals(setup)},
    "workers": lambda setup: {"workers_requests_per_second": growth.by_workers(setup)},
    "large_lines": lambda setup: {"large_lines": embeddings.large_lines(setup)},
    "passes": _passes,
}


def measure(
    model_name: str | None, parts: Collection[str], config: ControlConfig, say: Say
) -> Figures:
    figures: Figures = {}
    with connected_stack(SIMULATED) as stack:
        if generated.is_generated(model_name):
            model_name = generated.write_chat_model(stack.home.path)
        setup = Setup(stack, model_name or default_model(), config, say)
        for name, part in PARTS.items():
            if name in parts:
                figures |= part(setup)
    return figures


def describe(figures: Figures) -> list[str]:
    sentences = [str(figures[name]) for name in PARTS if name in figures]
    if rows := growth.table_rows(figures):
        sentences.append(table(["Growth", "Small", "Large", "Ratio"], rows, left=1))
    return sentences
