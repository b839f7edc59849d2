from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.management.base import OperatorCommand
from inferenceflow.operations.calibration import DEFAULT_SECONDS, Calibration
from inferenceflow.stack.options import IntRange
from scheduling.catalog.served_models import get_model, offered_models
from scheduling.fleet.pools import pool_served_models
from scheduling.fleet.workers import ready_workers
from scheduling.forecasting.speeds import SpeedModel


class Command(OperatorCommand):
    help = "Measure the workers' speed with a short workload, so that deadlines can be promised."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--model", help="default: each model that has a ready worker or a pool")
        parser.add_argument(
            "--seconds",
            type=IntRange(4, 3600),
            default=DEFAULT_SECONDS,
            help="for each model (default: %(default)s)",
        )

    def handle(self, *args: Any, model: str | None, seconds: int, **options: Any) -> None:
        ready = offered_models().filter(pk__in=ready_workers().values("served_model"))
        ready |= offered_models().filter(name__in=pool_served_models(timezone.now()))
        models = [get_model(model).loaded_model] if model else list(ready)
        if not models:
            raise DomainError("No worker is ready: run `inferenceflow up`, then calibrate.")
        for each in models:
            speed_model = Calibration(each, seconds=seconds, say=self.stdout.write).run()
            self.stdout.write(f"{each} is calibrated. {_summary(speed_model)}")
        if not (settings.SCHEDULER_V2_ENABLED and settings.ESTIMATOR_CALIBRATED):
            self.stdout.write("Promises also need SCHEDULER_V2_ENABLED and ESTIMATOR_CALIBRATED.")


def _summary(speed_model: SpeedModel) -> str:
    capacity, kinds = speed_model.capacity, " and ".join(map(str, speed_model.fits))
    reading = f"{1 / capacity.input:,.0f}" if capacity.input > 1e-7 else "over 10,000,000"
    if not any(fit.output_tokens for fit in speed_model.fits):
        return f"Its workers ({kinds}) read {reading} tokens a second."
    return (
        f"In batches of {capacity.batch:.0f}, its workers ({kinds}) read {reading} or "
        f"write {1 / capacity.output:,.0f} tokens a second."
    )
