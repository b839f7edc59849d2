"""A worker's side of LoRA adapters. `tests/system/test_vllm_adapters.py` runs them on vLLM."""

import argparse
import asyncio
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace

from tests.adapters import write_adapter
from tests.workers.control_plane import MODEL, chat, lasting, make_lease
from workers import messages
from workers.engines import SetupError
from workers.engines.simulated import SimulatedEngine
from workers.engines.vllm import adapters, start
from workers.engines.vllm.engine import VllmEngine
from workers.messages import AdapterSpec, Feature, adapter_digest
from workers.slots import Slots


def spec_of(folder):
    write_adapter(folder)
    return AdapterSpec(id=3, name="tuned", repository=str(folder), revision=adapter_digest(folder))


def vllm_options(**given):
    defaults = {"enable_lora": False, "max_lora_rank": 16, "max_loras": 1, "max_cpu_loras": None}
    return argparse.Namespace(**defaults | given)


def test_a_worker_finishes_its_requests_and_reloads_with_no_supervisor(start_worker):
    plane = start_worker("--simulated-speed", "700")
    plane.await_held(*plane.lease(lasting(200)))
    order = messages.Dismissal(boot_id=plane.boot_id, reason="Room.", restart=True, reload=True)

    plane.send(messages.DISMISS_TASK, order)

    assert plane.await_state("loading").boot_id != plane.boot_id
    assert ([r.status_code for r in plane.results], plane.process.poll()) == ([200], None)


def test_the_simulated_engine_answers_otherwise_with_an_adapter(tmp_path):
    async def answer(**adapter):
        engine, lease = SimulatedEngine(), make_lease({1: lasting(20)})
        await engine.load(MODEL)
        return (await engine.answer(replace(lease, **adapter), lease.requests[0]))[0]

    base, tuned = asyncio.run(answer()), asyncio.run(answer(adapter=spec_of(tmp_path)))

    assert base["choices"] != tuned["choices"]
    assert (base["model"], tuned["model"]) == ("tiny", "tuned")


@pytest.mark.parametrize(
    ("given", "rank", "expected"),
    [
        ({}, 4, (16, 8, 32)),
        ({"max_lora_rank": 8, "max_cpu_loras": 2}, 33, (64, 2, 2)),
        ({"max_lora_rank": 128, "max_loras": 3}, 16, (128, 3, 12)),
    ],
)
def test_room_is_made_within_the_operators_arguments(given, rank, expected):
    adapters.make_room(options := vllm_options(**given), rank)

    assert (options.max_lora_rank, options.max_loras, options.max_cpu_loras) == expected


def test_an_engine_that_cannot_start_with_adapters_serves_the_base(monkeypatch):
    async def load(options, *_):
        if options.enable_lora:
            raise SetupError("It does not support LoRA yet.")
        return "engine", "state"

    monkeypatch.setattr(start, "load", load)
    engine = VllmEngine([], has_gpu=False)
    engine._options = vllm_options()
    assert Feature.ADAPTERS in engine.features()

    assert asyncio.run(engine._start(replace(MODEL, adapter_rank=8))) == ("engine", "state")
    assert Feature.ADAPTERS not in engine.features()


def test_a_changed_folder_is_not_run_and_its_requests_are_given_back(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.lora.request", mock.Mock())
    spec, reports = spec_of(tmp_path), []
    write_adapter(tmp_path, seed=1)

    async def run():
        engine, vllm, idle = VllmEngine([], has_gpu=False), mock.AsyncMock(), asyncio.Event()
        state = SimpleNamespace(openai_serving_models=SimpleNamespace(lora_requests={}))
        engine._handlers, engine._adapters = mock.Mock(), adapters.Adapters(vllm, state)
        slots = Slots(engine, limit=1, report=reports.append, on_change=lambda: None)
        slots.take(replace(make_lease({1: chat(), 2: chat()}), adapter=spec), idle.set)
        await idle.wait()
        assert (reports, slots.held, engine._adapters.missing) == ([], [], [3])

        write_adapter(tmp_path)
        engine._adapters._retry_at[spec] = 0
        await engine._adapters.name_of(spec)
        assert (vllm.add_lora.await_count, engine._adapters.missing) == (1, [])
        engine._adapters.close()

    asyncio.run(run())
