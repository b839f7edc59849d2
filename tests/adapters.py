"""LoRA adapters with random weights, saved as PEFT saves them."""

import json

import numpy as np
from safetensors.numpy import save_file


def write_adapter(folder, base="tiny", *, seed=0, rank=8, size=8, layers=1, outputs=None, **config):
    """It changes each layer's `q_proj`, which takes `size` inputs."""
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(layers):
        name = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        for half, shape in (("A", (rank, size)), ("B", (outputs or size, rank))):
            tensors[f"{name}.lora_{half}.weight"] = rng.normal(0, 0.1, shape).astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    fields = {"peft_type": "LORA", "base_model_name_or_path": base, "target_modules": ["q_proj"]}
    fields |= {"r": rank, "lora_alpha": 2 * rank, "modules_to_save": None}
    (folder / "adapter_config.json").write_text(json.dumps(fields | config))
    return str(folder)
