"""The guards of `install_cpu_engine`. The install itself takes minutes and gigabytes."""

import sys
from unittest import mock

import pytest
from django.core.management import CommandError, call_command


@pytest.fixture(autouse=True)
def _nothing_is_installed():
    with mock.patch("subprocess.run", side_effect=AssertionError("it began to install")):
        yield


def test_it_leaves_another_build_of_vllm_alone(tmp_path, monkeypatch):
    (tmp_path / "vllm-0.32.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(CommandError, match="Another build of vLLM"):
        call_command("install_cpu_engine")


def test_it_leaves_the_systems_python_alone(tmp_path, monkeypatch):
    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))

    with pytest.raises(CommandError, match="virtual environment"):
        call_command("install_cpu_engine")
