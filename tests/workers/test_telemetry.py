"""The GPU tests replace NVML's calls with a stand-in: none of this has run on a real GPU."""

import asyncio
from types import SimpleNamespace

import pynvml
import pytest

from tests.gpu_machine import install_nvml
from tests.workers.control_plane import MODEL, chat, make_lease
from workers import hardware
from workers.engines.simulated import SimulatedEngine
from workers.engines.vllm import setup as vllm_setup
from workers.gpu_sensors import GpuSensors
from workers.messages import Counters
from workers.meter import Meter


def test_time_is_split_into_busy_and_overlapping_and_cut_at_steps():
    clock = SimpleNamespace(now=100.0)
    meter = Meter(lambda: clock.now)

    clock.now += 5
    with meter.request():
        clock.now += 1
        assert (meter.read().seconds, meter.read().busy_seconds) == (5, 0)
        with meter.request():
            clock.now += 2
            meter.record(input_tokens=30, cached_tokens=10, output_tokens=2, preemptions=1)
            clock.now += 4  # A slow step, whose tokens are still to come.
            assert (meter.read().seconds, meter.read().busy_seconds) == (8, 3)
            meter.record(output_tokens=2)
    clock.now += 8

    assert meter.read() == Counters(
        seconds=20,
        busy_seconds=7,
        overlap_seconds=6,
        request_seconds=13,
        steps=2,
        input_tokens=30,
        cached_tokens=10,
        output_tokens=4,
        preemptions=1,
    )


@pytest.mark.parametrize("speed", [None, 4000])
def test_the_simulated_engine_counts_exactly_what_it_answers(speed):
    async def scenario():
        engine = SimulatedEngine(speed=speed)
        assert engine.telemetry().counters is None
        await engine.load(MODEL)
        lease = make_lease({n: chat(max_tokens=10 * n, ignore_eos=True) for n in (1, 2, 3)})
        answers = await asyncio.gather(*(engine.answer(lease, each) for each in lease.requests))
        return engine.telemetry(), [usage for _, usage in answers]

    telemetry, usages = asyncio.run(scenario())

    assert telemetry.counters.output_tokens == 60
    assert telemetry.counters.input_tokens == sum(usage.input_tokens for usage in usages)
    assert (telemetry.in_flight, telemetry.kv_usage, telemetry.gpu_utilization) == (0, None, None)


def test_simulated_tokens_count_before_their_request_ends():
    async def scenario():
        engine = SimulatedEngine(speed=20_000)
        await engine.load(MODEL)
        lease = make_lease({n: chat(max_tokens=1000, n=1000, ignore_eos=True) for n in range(4)})
        tasks = [asyncio.create_task(engine.answer(lease, each)) for each in lease.requests]
        while (telemetry := engine.telemetry()).counters.output_tokens < 2000:
            await asyncio.sleep(0.01)
        assert not any(task.done() for task in tasks)
        return telemetry

    telemetry = asyncio.run(scenario())

    assert telemetry.in_flight == 4
    assert 1 < telemetry.counters.output_tokens / telemetry.counters.steps < 4.01


def test_the_label_tells_apart_gpus_and_engine_arguments():
    def label(gpus, *arguments):
        return hardware.describe(gpus, vllm_setup.fingerprint([*arguments], has_gpu=bool(gpus)))

    labels = [label([]), label(["A"]), label(["B"]), label(["A", "A"]), label(["A"], "--x=secret")]

    assert len(set(labels)) == len(labels)
    assert label(["A"]) == labels[1]
    assert "secret" not in labels[-1]
    assert len(label(["A" * 300])) <= 200


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    """Three GPUs. Each one's handle is its index, and it is more loaded than the one before."""
    gpus = [
        {
            "utilization": {"gpu": 50 * index},
            "memory": {"used": 10 * index, "free": 80 - 10 * index, "total": 80},
            "milliwatts": 100_500 * index,
        }
        for index in range(3)
    ]
    install_nvml(monkeypatch, tmp_path, gpus)
    return monkeypatch


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize("visible", ["1,2", "GPU-2a, 1"])
def test_only_the_visible_gpus_are_measured(nvml, visible):
    nvml.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert GpuSensors().read() == {
        "gpu_utilization": 0.75,
        "gpu_memory_used_bytes": 30,
        "gpu_memory_total_bytes": 160,
        "gpu_power_watts": 301.5,
    }


def test_an_unsupported_metric_is_none_and_the_others_are_kept(nvml):
    nvml.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda gpu: unsupported() if gpu else 1)
    nvml.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=2**32))

    assert list(GpuSensors().read().values()) == [None, 30, 240, None]

    nvml.setattr(pynvml, "nvmlInit", unsupported)
    assert set(GpuSensors().read().values()) == {None}
