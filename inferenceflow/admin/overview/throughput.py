"""The plot of each served model's tokens a second over the last ten minutes."""

from collections import defaultdict
from datetime import datetime, timedelta

from inferenceflow.admin.overview.periods import Period
from inferenceflow.monitoring.stats import productive_samples
from scheduling.models import Worker

PERIOD = Period("last 10 minutes", timedelta(seconds=10), 62, "%H:%M:%S")


def throughput_plot(workers: list[Worker], now: datetime) -> dict[str, object] | None:
    # Omit the latest steps: the samples that cover them have not all arrived.
    starts = PERIOD.starts(now - PERIOD.step / 2)[1:-1]
    model_of = {worker.pk: _label(worker) for worker in workers}
    samples = productive_samples(workers, since=starts[0])
    speeds: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(starts))
    step = PERIOD.step.total_seconds()
    for worker, ended_at, seconds, tokens in samples.values_list(
        "worker", "ended_at", "seconds", "tokens"
    ):
        # Spread each sample over the steps that it spans, so that a steady speed plots flat.
        end = (ended_at - starts[0]).total_seconds() / step
        start = end - seconds / step
        for index in range(max(0, int(start)), min(len(starts), int(end) + 1)):
            overlap = min(end, index + 1) - max(start, index)
            speeds[model_of[worker]][index] += tokens / seconds * overlap
    models = {name: [round(speed, 1) for speed in speeds[name]] for name in sorted(speeds)}
    return {"labels": PERIOD.labels(starts), "models": models} if models else None


def _label(worker: Worker) -> str:
    name = worker.served_model.name
    return f"{name} (input)" if worker.has_no_output else name
