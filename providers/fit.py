"""Whether a model fits a GPU, estimated from its configuration. No I/O."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from providers import gpus
from providers.offers import Offer

GB = 2**30
USABLE_SHARE = 0.9  # The fraction of GPU memory. vLLM takes 0.92, so this leaves a margin.
ENGINE_GB = 1.5  # Activations and CUDA graphs, on each GPU.
ASSUMED_KV_BYTES_PER_TOKEN = 128 * 2**10  # Typical of an 8B model.
STEP_TOKENS = 8192  # A sliding window's layers also hold the tokens of the engine's current step.

# Gemma 3's configurations leave out what equals these defaults of transformers.
_GEMMA_3 = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262_208,
    "tie_word_embeddings": True,
    "sliding_window_pattern": 6,
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_WEIGHT_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4}


class ModelSize(msgspec.Struct, frozen=True, kw_only=True):
    weights_bytes: int
    active_parameters: int  # Parameters used for each token.
    kv_bytes_per_token: int
    kv_heads: int | None = None  # With more GPUs than KV heads, the heads are replicated.
    sliding_window: int = 0
    sliding_share: float = 0  # The fraction of attention layers that use the sliding window.

    @classmethod
    def from_parameters(cls, parameters: int) -> Self:
        return cls(
            weights_bytes=2 * parameters,
            active_parameters=parameters,
            kv_bytes_per_token=ASSUMED_KV_BYTES_PER_TOKEN,
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        """Estimates the size from a Hugging Face `config.json`. None if key fields are missing."""
        config = _text_config(config)
        width = _first(config, "hidden_size", "n_embd", "d_model")
        layers = _first(config, "num_hidden_layers", "n_layer")
        heads = _first(config, "num_attention_heads", "n_head")
        vocabulary = _first(config, "vocab_size")
        if not (width and layers and heads and vocabulary):
            return None
        head_width = _first(config, "head_dim") or width // heads
        kv_heads = _first(config, "num_key_value_heads") or heads
        attention = 2 * width * head_width * (heads + kv_heads)
        cached = 2 * kv_heads * head_width  # A key and a value.
        if rank := _first(config, "kv_lora_rank"):  # Latent attention keeps one short vector.
            kv_heads, cached = 1, rank + _first(config, "qk_rope_head_dim")
        full, sliding = _attention_layers(config, layers)
        stored, active = _feed_forward(config, width)
        embeddings = vocabulary * width * (1 if config.get("tie_word_embeddings") else 2)
        unquantised = embeddings + _vision_parameters(config)
        return cls(
            weights_bytes=2 * unquantised + layers * (attention + stored) * _bits(config) // 8,
            active_parameters=vocabulary * width + layers * (attention + active),
            kv_bytes_per_token=2 * (full + sliding) * cached,  # At 16 bits.
            kv_heads=kv_heads,
            sliding_window=_first(config, "sliding_window"),
            sliding_share=sliding / (full + sliding),
        )

    def kv_bytes(self, context_length: int, gpu_count: int = 1) -> float:
        """The KV cache bytes of one full context, summed over the GPUs that share the model."""
        in_window = min(context_length, self.sliding_window + STEP_TOKENS)
        tokens = (1 - self.sliding_share) * context_length + self.sliding_share * in_window
        return self.kv_bytes_per_token * tokens * max(1, gpu_count / (self.kv_heads or gpu_count))


def splits_evenly(config: Mapping[str, Any], gpu_count: int) -> bool:
    """Whether vLLM accepts this tensor parallel size, which must divide each layer evenly."""
    config = _text_config(config)
    heads = _first(config, "num_attention_heads", "n_head")
    kv_heads = _first(config, "num_key_value_heads") or heads
    vocabulary = math.ceil(_first(config, "vocab_size") / 64) * 64  # vLLM pads it.
    sizes = (heads, vocabulary, _first(config, "intermediate_size"))
    shares_kv_heads = kv_heads % gpu_count == 0 or gpu_count % kv_heads == 0
    return shares_kv_heads and all(size % gpu_count == 0 for size in sizes)


def has_experts(config: Mapping[str, Any]) -> bool:
    return bool(_first(_text_config(config), *_EXPERT_COUNTS))


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    text = config.get("text_config") or config.get("language_config")
    defaults = _GEMMA_3 if config.get("model_type") in ("gemma3", "gemma3_text") else {}
    return {**defaults, **config, **(text if isinstance(text, dict) else {})}


def _vision_parameters(config: Mapping[str, Any]) -> int:
    """The image encoder's parameters. vLLM loads it even if it is sent only text."""
    vision = config.get("vision_config")
    if not isinstance(vision, dict):
        return 0
    width = _first(vision, "embed_dim", "hidden_size")
    return 12 * width * width * _first(vision, "num_hidden_layers", "depth")


def _attention_layers(config: Mapping[str, Any], layers: int) -> tuple[int, int]:
    """The numbers of full and of sliding-window attention layers. Recurrent ones are neither."""
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        counts = kinds.count("full_attention"), kinds.count("sliding_attention")
        return counts if any(counts) else (layers, 0)
    if pattern := _first(config, "sliding_window_pattern"):
        return layers // pattern, layers - layers // pattern
    return max(1, layers // (_first(config, "full_attention_interval") or 1)), 0


def _feed_forward(config: Mapping[str, Any], width: int) -> tuple[int, int]:
    """One layer's feed-forward parameters: the total, and those active for one token."""
    inner = _first(config, "intermediate_size")
    experts = _first(config, *_EXPERT_COUNTS)
    if not experts:
        dense = 3 * width * inner if inner else 8 * width * width
        return dense, dense
    expert = 3 * width * (_first(config, "moe_intermediate_size") or inner or width)
    return experts * expert, (_first(config, "num_experts_per_tok") or experts) * expert


def _bits(config: Mapping[str, Any]) -> int:
    """Bits per weight in memory: 16 for 32-bit weights, as in vLLM, and for unknown methods."""
    quantisation = config.get("quantization_config")
    if not isinstance(quantisation, dict):
        return 16
    # Each method has its own key: bitsandbytes, compressed-tensors, ModelOpt.
    text = json.dumps(quantisation)
    stated = re.search(
        r'"load_in_(\d)bit": true|"weights": \{[^{}]*"num_bits": (\d+)|"quant_algo": "[A-Z]*(\d)',
        text,
    )
    by_method = _WEIGHT_BITS.get(str(quantisation.get("quant_method")), 16)
    return _first(quantisation, "bits", "w_bit") or (
        int(next(filter(None, stated.groups()))) if stated else by_method
    )


def _first(config: Mapping[str, Any], *names: str) -> int:
    values = (config.get(name) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)


def kv_room_bytes(
    size: ModelSize, vram_gb: float, gpu_count: int, share: float = USABLE_SHARE
) -> float:
    return (vram_gb * share - ENGINE_GB) * GB * gpu_count - size.weights_bytes


def fits(
    size: ModelSize,
    context_length: int,
    vram_gb: float,
    gpu_count: int,
    share: float = USABLE_SHARE,
) -> bool:
    """Whether the weights and one full context fit, which vLLM requires in order to start."""
    room = kv_room_bytes(size, vram_gb, gpu_count, share)
    return room >= size.kv_bytes(context_length, gpu_count)


def gpus_for_one_copy(size: ModelSize, context_length: int, offer: Offer) -> int | None:
    counts = (n for n in (1, 2, 4, 8, 16) if n <= (offer.gpu_count or 0))
    return next((n for n in counts if fits(size, context_length, offer.vram_gb or 0, n)), None)


def needed_gb(size: ModelSize, context_length: int, gpu_count: int = 1) -> float:
    """The total GB of memory that the GPUs need."""
    held = size.weights_bytes + size.kv_bytes(context_length, gpu_count)
    return (held / GB + ENGINE_GB * gpu_count) / USABLE_SHARE


def unfit_reason(size: ModelSize, context_length: int, offer: Offer) -> str | None:
    if not gpus.is_supported(offer):
        return "the worker does not run on this GPU"
    if not (offer.vram_gb and offer.gpu_count):
        return "its GPU memory is unknown"
    if not gpus_for_one_copy(size, context_length, offer):
        needs, has = needed_gb(size, context_length), f"{offer.gpu_count} x {offer.vram_gb:g} GB"
        return f"the model does not fit: it needs {needs:.1f} GB, not {has}"
    return None
