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
    """Installs what an extra cannot: torch's CPU build, and vLLM without three dependencies."""

    help = "Install vLLM's CPU build, to try InferenceFlow without a GPU. It takes about 4 GB."

    def handle(self, **_: Any) -> None:
        _check_environment()
        install = (*_uv(), "pip", "install", "--python", sys.executable, "--no-deps")
        torch = ("-r", _LOCKS / "cpu-torch.txt")
        self.stdout.write("Installing torch's CPU build, then vLLM. This takes a few minutes.")
        # Try pip's configured index first, then PyTorch's own: PyPI has no CPU build.
        if subprocess.run((*_PIP, *torch), capture_output=True).returncode:
            _run("torch", *install, "--torch-backend", "cpu", *torch)
        _run("vLLM", *install, "--compile-bytecode", "-r", _LOCKS / "worker-cpu.txt")
        self.stdout.write("vLLM is installed. `inferenceflow up` now runs it on the CPU.")


def _check_environment() -> None:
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
    """The command that runs uv, which knows PyTorch's index. It is installed if missing."""
    if found := shutil.which("uv"):  # An environment that uv made has no pip.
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
