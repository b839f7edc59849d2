import pytest

from tests.factories import make_vision_model
from tests.scheduling.conftest import TIERS, customer, harness, model  # noqa: F401
from workers.messages import Feature


@pytest.fixture
def seeing(db):
    return make_vision_model(tiers=TIERS)


@pytest.fixture
def worker(harness, seeing):  # noqa: F811
    return harness.start_worker(model="seeing", features=[Feature.IMAGES])
