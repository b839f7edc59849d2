from celery import shared_task

from scheduling.forecasting.predictions import refresh_forecasts
from scheduling.periodic import alone


@shared_task(name="scheduling.refresh_forecasts")
def refresh() -> None:
    with alone("refresh_forecasts") as ours:
        if ours:
            refresh_forecasts()
