"""Checks vLLM's installed build, and sets its environment variables."""

import importlib.metadata
import os
import sys
import sysconfig

from workers.engines import SetupError
from workers.engines.vllm.arguments import default_arguments
from workers.messages import MAX_STOP_STRINGS

_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_MAX_STOP_STRINGS": str(MAX_STOP_STRINGS)}
_GPU_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # Numbers the GPUs as NVML does.
    # FlashInfer's sampler is compiled at start-up, by an `nvcc` that few machines have.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
_CPU_TUNING = ("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_OMP_THREADS_BIND", "OMP_NUM_THREADS")


def check_build(*, has_gpu: bool) -> None:
    versions = {name: _installed_version(name) for name in ("vllm", "vllm-cpu")}
    if not any(versions.values()):
        raise SetupError(
            "vLLM is not installed: install the `gpu` extra or, without a GPU, run "
            "`inferenceflow install_cpu_engine`."
        )
    is_cpu_build = bool(versions["vllm-cpu"]) or versions["vllm"].endswith("cpu")
    if has_gpu and is_cpu_build:
        raise SetupError(
            "This machine has a GPU, but vLLM's CPU build is installed: install the `gpu` extra "
            "in a new environment, or set CUDA_VISIBLE_DEVICES to nothing to stay on the CPU."
        )
    if not has_gpu and not is_cpu_build:
        raise SetupError(
            "vLLM's GPU build is installed, but no GPU is visible: check `nvidia-smi` and "
            "CUDA_VISIBLE_DEVICES, or run `inferenceflow install_cpu_engine` in a new environment."
        )


def _installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def set_environment(*, has_gpu: bool) -> None:
    for name, value in (_ENVIRONMENT | (_GPU_ENVIRONMENT if has_gpu else _CPU_ENVIRONMENT)).items():
        os.environ.setdefault(name, value)
    # vLLM runs `ninja`, which is installed beside Python, in a folder that may not be on PATH.
    programs = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    os.environ["PATH"] = os.pathsep.join(programs)
    # A fork would copy the locks of Celery's thread.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    # Its warning about a killed engine's semaphores would come after the worker's last line.
    quiet = "ignore:::multiprocessing.resource_tracker"
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), quiet]))


def fingerprint(arguments: list[str], *, has_gpu: bool) -> list[str]:
    """The version and settings that affect the engine's speed, for the hardware label."""
    version = _installed_version("vllm") or _installed_version("vllm-cpu")
    environment = {**_CPU_ENVIRONMENT, **os.environ}
    tuning = [environment.get(name, "") for name in _CPU_TUNING if not has_gpu]
    return [version, *tuning, *default_arguments(has_gpu=has_gpu), *arguments]
