"""Whether a model fits an offer, estimated from its configuration. No I/O."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from providers import gpus
from providers.offers import Offer

GB = 2**30
USABLE_SHARE = 0.9  # vLLM's default share of a GPU's memory.
ENGINE_GB = 1.5  # Activations and CUDA graphs, on each GPU.
ASSUMED_KV_BYTES_PER_TOKEN = 128 * 2**10  # That of a common 8-billion model.


class ModelSize(msgspec.Struct, frozen=True, kw_only=True):
    weights_bytes: int
    active_parameters: int  # Those that each token passes through.
    kv_bytes_per_token: int

    @classmethod
    def from_parameters(cls, parameters: int) -> Self:
        return cls(
            weights_bytes=2 * parameters,
            active_parameters=parameters,
            kv_bytes_per_token=ASSUMED_KV_BYTES_PER_TOKEN,
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        """For a transformer in Hugging Face's format. None if too little is stated."""
        text = config.get("text_config")
        config = {**config, **text} if isinstance(text, dict) else config
        width = _first(config, "hidden_size", "n_embd", "d_model")
        layers = _first(config, "num_hidden_layers", "n_layer")
        heads = _first(config, "num_attention_heads", "n_head")
        vocabulary = _first(config, "vocab_size")
        if not (width and layers and heads and vocabulary):
            return None
        head_width = _first(config, "head_dim") or width // heads
        kv_width = (_first(config, "num_key_value_heads") or heads) * head_width
        attention = 2 * width * (heads * head_width + kv_width)
        stored, active = _feed_forward(config, width)
        embeddings = vocabulary * width * (1 if config.get("tie_word_embeddings") else 2)
        return cls(
            weights_bytes=2 * embeddings + layers * (attention + stored) * _bits(config) // 8,
            active_parameters=vocabulary * width + layers * (attention + active),
            kv_bytes_per_token=2 * 2 * layers * kv_width,  # A key and a value, at 16 bits.
        )


def _feed_forward(config: Mapping[str, Any], width: int) -> tuple[int, int]:
    """One layer's parameters: all of them, and those that one token uses."""
    inner = _first(config, "intermediate_size")
    experts = _first(config, "num_local_experts", "num_experts", "n_routed_experts")
    if not experts:
        dense = 3 * width * inner if inner else 8 * width * width
        return dense, dense
    expert = 3 * width * (_first(config, "moe_intermediate_size") or inner or width)
    return experts * expert, (_first(config, "num_experts_per_tok") or experts) * expert


def _bits(config: Mapping[str, Any]) -> int:
    """vLLM loads 32-bit weights at 16. An unknown quantisation is taken to save nothing."""
    quantisation = config.get("quantization_config")
    if not isinstance(quantisation, dict):
        return 16
    by_method = {"fp8": 8, "mxfp4": 4}.get(str(quantisation.get("quant_method")), 16)
    return _first(quantisation, "bits") or by_method


def _first(config: Mapping[str, Any], *names: str) -> int:
    values = (config.get(name) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def kv_room_bytes(size: ModelSize, vram_gb: float, gpu_count: int) -> float:
    return (vram_gb * USABLE_SHARE - ENGINE_GB) * GB * gpu_count - size.weights_bytes


def gpus_for_one_copy(size: ModelSize, context_length: int, offer: Offer) -> int | None:
    """An engine starts only if one whole context fits beside the weights."""
    counts = (n for n in (1, 2, 4, 8, 16) if n <= (offer.gpu_count or 0))
    needed = size.kv_bytes_per_token * context_length
    return next((n for n in counts if kv_room_bytes(size, offer.vram_gb or 0, n) >= needed), None)


def needed_gb(size: ModelSize, context_length: int) -> float:
    held = size.weights_bytes + size.kv_bytes_per_token * context_length
    return (held / GB + ENGINE_GB) / USABLE_SHARE


def misfit(size: ModelSize, context_length: int, offer: Offer) -> str | None:
    if not gpus.is_supported(offer):
        return "the worker does not run on this GPU"
    if not (offer.vram_gb and offer.gpu_count):
        return "its GPU memory is unknown"
    if not gpus_for_one_copy(size, context_length, offer):
        has = f"{offer.gpu_count} x {offer.vram_gb:g} GB"
        return (
            f"the model does not fit: it needs {needed_gb(size, context_length):.1f} GB, not {has}"
        )
    return None
