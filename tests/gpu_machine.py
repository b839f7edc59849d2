"""Stand-ins for a GPU machine: an `nvidia-smi`, and real models' configs without their weights."""

import json
import os

from experiments.tiny_model import write_tiny_model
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
    """Puts first on PATH an `nvidia-smi` that answers `--query-gpu` for these GPUs."""
    lines = ["#!/bin/sh", 'fields="${1#--query-gpu=}"']
    for index, size in enumerate(sizes_gb):
        used = 1024 * used_gb[index] if index < len(used_gb) else 1
        values = {
            "index": index,
            "uuid": f"GPU-{os.getpid()}x{index}",
            "name": f"Card {size}GB",
            "memory.total": f"{_MIB[size]} MiB",
            "memory.free": f"{_MIB[size] - used} MiB",
            "driver_version": driver,
            "compute_cap": capability if isinstance(capability, str) else capability[index],
        }
        script = ";".join(f"s/{field}/{value}/" for field, value in values.items())
        lines.append(f"echo \"$fields\" | sed '{script};s/,/, /g'")
    program = folder / "bin" / "nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    program.write_text("\n".join(lines))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
