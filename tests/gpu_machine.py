"""Stand-ins for a GPU machine: a fake NVML, and real models' configs without their weights."""

import inspect
import json
import os
import tempfile
from pathlib import Path

import pynvml

from experiments.tiny_model import write_tiny_model
from tests import fake_nvml
from tests.factories import CHAT_TEMPLATE

QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 9728,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40_960,
}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28_672,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
# As published: it leaves out the heads, the vocabulary and the context.
GEMMA3_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}
_MIB = {4: 4096, 12: 12_288, 24: 24_564, 80: 81_559}  # What real cards of these sizes report.


def write_model(folder, config):
    write_tiny_model(folder, CHAT_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pretend_gpus(
    monkeypatch, folder, sizes_gb, *, driver="580.95.05", used_gb=(), capability="8.9"
):
    """Fakes a machine with cards of these sizes."""
    gpus = []
    for index, size in enumerate(sizes_gb):
        total, used = _MIB[size] << 20, used_gb[index] << 30 if index < len(used_gb) else 1 << 20
        version = capability if isinstance(capability, str) else capability[index]
        gpus.append(
            {
                "uuid": f"GPU-{os.getpid()}x{index}",
                "name": f"Card {size}GB",
                "memory": {"total": total, "used": used, "free": total - used},
                "capability": tuple(map(int, version.split("."))),
            }
        )
    install_nvml(monkeypatch, folder, gpus, driver=driver)


def install_nvml(monkeypatch, folder, gpus, *, driver="580.95.05"):
    """Fakes NVML in this process and, through `sitecustomize`, in its subprocesses."""
    unsupported = dict.fromkeys(["memory", "capability", "utilization", "milliwatts"])
    gpus = [
        {"uuid": f"GPU-{index}abc", "name": "Card", **unsupported, **gpu}
        for index, gpu in enumerate(gpus)
    ]
    for name, call in fake_nvml.fake_calls(gpus, driver).items():
        monkeypatch.setattr(pynvml, name, call)
    site = Path(tempfile.mkdtemp(prefix="nvml-", dir=folder))
    patch = f"vars(pynvml).update(fake_calls({gpus!r}, {driver!r}))"
    (site / "sitecustomize.py").write_text(f"{inspect.getsource(fake_nvml)}\n{patch}\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
