import pytest

from tests.experiments.played import Lab
from tests.providers.fixtures import runpod  # noqa: F401
from tests.scheduling.conftest import customer, harness, model  # noqa: F401


@pytest.fixture
def lab(harness, model, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    return Lab(harness, model)


@pytest.fixture
def worker(lab):
    return lab.harness.start_worker()
