import pytest

from tests.providers.conftest import wait, waits  # noqa: F401
from tests.providers.fixtures import runpod  # noqa: F401
from tests.scheduling.conftest import customer, harness, model  # noqa: F401


@pytest.fixture(autouse=True)
def _home(monkeypatch, tmp_path):
    monkeypatch.setenv("INFERENCEFLOW_HOME", str(tmp_path / "home"))
