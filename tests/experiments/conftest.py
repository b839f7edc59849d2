import pytest

from tests.experiments.played import Lab
from tests.providers.fixtures import runpod  # noqa: F401
from tests.scheduling.conftest import customer, model, plant  # noqa: F401


@pytest.fixture
def lab(plant, model, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    return Lab(plant, model)


@pytest.fixture
def worker(lab):
    return lab.plant.start_worker()
