from datetime import timedelta

import pytest
from django.utils import timezone

from inferenceflow.operations.renting import service
from tests.providers.fixtures import lambda_cloud, runpod, vast  # noqa: F401
from tests.providers.stand_ins.runpod import RTX_4090
from tests.scheduling.conftest import customer, harness, model  # noqa: F401


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses between calls are recorded, not waited out."""
    seconds = []
    for module in ("clients.base", "clients.vast", "rentals"):
        monkeypatch.setattr(f"providers.{module}.sleep", seconds.append)
    return seconds


@pytest.fixture
def rent(runpod, harness, model, settings):  # noqa: F811
    settings.PROVISIONING_ENABLED = True

    def rent(**changes):
        terms = {
            "offer_id": RTX_4090,
            "model": model,
            "image": "example.com/worker@sha256:0",
            "duration": timedelta(hours=2),
            "budget_micro_usd": 5_000_000,
        }
        return service.rent(**terms | changes)

    return rent


@pytest.fixture
def wait(monkeypatch):
    """Moves Django's clock on."""
    now, ahead = timezone.now, []
    monkeypatch.setattr(timezone, "now", lambda: now() + sum(ahead, timedelta()))
    return lambda **duration: ahead.append(timedelta(**duration))
