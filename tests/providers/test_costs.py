from datetime import timedelta

import msgspec
import pytest

from providers import costs, fit, gpus
from providers.offers import Offer, Stock
from tests.gpu_machine import GEMMA3_4B, LLAMA_70B, QWEN3_4B

MIXTRAL = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14_336,
    "vocab_size": 32_000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
SIZE = fit.ModelSize.from_config(QWEN3_4B)
OFFER = Offer(
    id="a",
    provider="vast",
    gpu_name="RTX 4090",
    gpu_count=1,
    vram_gb=24,
    stock=Stock.AVAILABLE,
    hourly_micro_usd=400_000,
    storage_micro_usd_per_gb_month=180_000,
    download_micro_usd_per_gb=0,
    upload_micro_usd_per_gb=0,
    reliability=1,
)


def offer(**changes):
    return msgspec.structs.replace(OFFER, **changes)


def rank(*offers, requests=10_000, hours=24, measurements=()):
    workload = costs.Workload(
        input_tokens=800 * requests,
        output_tokens=200 * requests,
        requests=requests,
        size=SIZE,
        context_length=10_240,
    )
    conditions = costs.Conditions(
        deadline=timedelta(hours=hours),
        startup=timedelta(minutes=30),
        disk_gb=80,
        min_reliability=0.95,
    )
    return costs.rank(offers, workload, conditions, measurements)


@pytest.mark.parametrize(
    ("config", "published", "active"),
    [(QWEN3_4B, 4.02e9, 4.02e9), (MIXTRAL, 46.7e9, 12.9e9), (GEMMA3_4B, 3.88e9, 3.88e9)],
)
def test_a_configuration_gives_the_published_parameter_count(config, published, active):
    size = fit.ModelSize.from_config(config)
    assert size.weights_bytes / 2 == pytest.approx(published, rel=0.005)
    assert size.active_parameters == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize(
    ("quantisation", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": False, "load_in_4bit": True}, 4),
        ({"config_groups": {"g": {"input": {"num_bits": 8}, "weights": {"num_bits": 4}}}}, 4),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4),
        ({"quant_method": "fp8"}, 8),
    ],
)
def test_bits_are_read_for_each_quantisation_method(quantisation, bits):
    size = fit.ModelSize.from_config(LLAMA_70B | {"quantization_config": quantisation})

    assert size.weights_bytes == pytest.approx(4.2e9 + 68.45e9 * bits / 8, rel=0.005)


def test_an_image_encoder_counts_among_the_weights():
    config = GEMMA3_4B | {"vision_config": {"hidden_size": 1152, "num_hidden_layers": 27}}

    assert fit.ModelSize.from_config(config).weights_bytes / 2 == pytest.approx(4.3e9, rel=0.005)


def test_the_kv_cache_follows_the_kind_of_attention():
    def kv_bytes(config, gpu_count=1):
        return fit.ModelSize.from_config(config).kv_bytes(100_000, gpu_count)

    layer = 100_000 * 8 * 128 * 4
    latent = LLAMA_70B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    hybrid = LLAMA_70B | {"layer_types": ["linear_attention"] * 60 + ["full_attention"] * 20}

    assert (
        kv_bytes(LLAMA_70B) == kv_bytes(LLAMA_70B, 8) == kv_bytes(LLAMA_70B, 16) / 2 == 80 * layer
    )
    assert kv_bytes(hybrid) == 20 * layer
    assert kv_bytes(latent, 8) == 8 * 80 * 100_000 * 576 * 2
    assert kv_bytes(GEMMA3_4B) == pytest.approx(5 * layer + 29 * layer * (1024 + 8192) / 100_000)


def test_the_context_and_the_number_of_gpus_decide_a_fit():
    assert fit.unfit_reason(SIZE, 10_240, offer(vram_gb=12)) is None
    assert fit.unfit_reason(SIZE, 32_768, offer(vram_gb=12))
    assert fit.gpus_for_one_copy(SIZE, 32_768, offer(vram_gb=12, gpu_count=4)) == 2


def test_a_measured_run_sets_the_speed_of_its_own_hardware_alone():
    run = costs.Measurement(
        source="first",
        gpu_name="NVIDIA GeForce RTX 4090",
        gpu_count=1,
        input_tokens=8000,
        output_tokens=2000,
        seconds=5.4,
    )
    others = offer(id="b", gpu_name="RTX 4090D"), offer(id="c", gpu_count=2)
    estimates = {e.offer.id: e for e in rank(OFFER, *others, measurements=[run])[0]}

    assert estimates["a"].throughput_basis == "measured (first)"
    assert estimates["a"].seconds == pytest.approx(2 * 3600)  # 1.5 hours, and the start-up.
    assert estimates["a"].total_micro_usd == pytest.approx(2 * (400_000 + 20_000), abs=2)
    assert all(estimates[other].throughput_basis.startswith("assumed") for other in "bc")


def test_the_lowest_hourly_price_does_not_always_win():
    slow = offer(id="slow", gpu_name="L4", hourly_micro_usd=300_000)
    metered = offer(id="metered", hourly_micro_usd=390_000, download_micro_usd_per_gb=50_000)

    def order(requests):
        return [e.offer.id for e in rank(slow, metered, OFFER, requests=requests)[0]]

    assert order(100) == ["slow", "a", "metered"]
    assert order(50_000)[0] == "a"


def test_the_more_reliable_of_two_equals_wins():
    ranked, _ = rank(offer(reliability=0.96), offer(id="b", reliability=0.999))
    assert [estimate.offer.id for estimate in ranked] == ["b", "a"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"vram_gb": 8}, "does not fit"),
        ({"vram_gb": None}, "memory is unknown"),
        ({"gpu_name": "AMD Instinct MI300X OAM"}, "does not run"),
        ({"compute_capability": 6.1}, "does not run"),
        ({"stock": Stock.NONE}, "sold out"),
        ({"stock": Stock.UNKNOWN}, "stock is unknown"),
        ({"reliability": 0}, "reliability"),
        ({"max_disk_gb": 40}, "disk"),
        ({"max_seconds": 600}, "offer ends"),
        ({"hourly_micro_usd": None}, "hourly price"),
        ({"upload_micro_usd_per_gb": None}, "upload fee"),
        ({"gpu_name": "T4"}, "miss the deadline"),
    ],
)
def test_each_exclusion_has_its_reason(changes, reason):
    ranked, (excluded,) = rank(OFFER, offer(id="b", **changes), hours=1.5)
    assert [estimate.offer for estimate in ranked] == [OFFER]
    assert reason in excluded.reasons[0]


def test_each_providers_spelling_finds_the_same_datasheet():
    for names in (
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000Ada"),
        ("NVIDIA A100-SXM4-80GB", "A100 (80 GB SXM4)"),
        ("NVIDIA H100 80GB HBM3", "H100 SXM", "H100 (80 GB SXM5)"),
    ):
        (sheet,) = {gpus.datasheet(name) for name in names}
        assert sheet
    assert gpus.datasheet("NVIDIA A10") != gpus.datasheet("NVIDIA A100")
