import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from billing.errors import DomainError
from inferenceflow.management.base import OperatorCommand

_LOCKS = Path(sysconfig.get_path("data"), "share", "inferenceflow")  # The wheel puts them there.
_PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile")


class Command(OperatorCommand):
    """An extra cannot do this: torch's CPU build is not on PyPI, and three of vLLM's
    dependencies must be left out."""

    help = "Install vLLM's CPU build, to try InferenceFlow without a GPU. It takes about 4 GB."
    requires_system_checks = []

    def handle(self, **_: Any) -> None:
        _refuse_unless_it_fits()
        install = (*_uv(), "pip", "install", "--python", sys.executable, "--no-deps")
        torch = ("-r", _LOCKS / "cpu-torch.txt")
        self.stdout.write("Installing torch's CPU build, then vLLM. This takes a few minutes.")
        # A copy that pip is set up to find comes first, then PyTorch's own CPU index.
        if subprocess.run((*_PIP, *torch), capture_output=True).returncode:
            _run("torch", *install, "--torch-backend", "cpu", *torch)
        _run("vLLM", *install, "--compile-bytecode", "-r", _LOCKS / "worker-cpu.txt")
        self.stdout.write("vLLM is installed. `inferenceflow up` now runs it on the CPU.")


def _refuse_unless_it_fits() -> None:
    if sys.prefix == sys.base_prefix and not Path(sys.prefix, "conda-meta").is_dir():
        raise DomainError(
            "This would replace packages of the system's Python: install InferenceFlow into a "
            "virtual environment of its own."
        )
    if any(distributions(name="vllm")):
        raise DomainError(
            "Another build of vLLM is installed here: use a new virtual environment, without "
            "the `gpu` extra."
        )


def _uv() -> tuple[str, ...]:
    """It knows PyTorch's index. An environment that uv made has no pip, but then uv is at hand."""
    if found := shutil.which("uv"):
        return (found,)
    if not importlib.util.find_spec("pip"):
        _run("pip", sys.executable, "-m", "ensurepip")
    _run("uv", *_PIP, "uv")
    return (sys.executable, "-m", "uv")


def _run(what: str, *command: str | Path) -> None:
    if subprocess.run(command).returncode:
        raise DomainError(
            f"{what} could not be installed: the cause is above. It is safe to retry."
        )
