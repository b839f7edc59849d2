"""vLLM's `AsyncLLMEngine`, behind vLLM's own OpenAI handlers."""

import contextlib
import copy
import logging
import multiprocessing
import os
import signal
import time
from multiprocessing.process import BaseProcess
from typing import Any

import msgspec

from workers.engines import RESPONSES, Answer, SetupError, UnavailableError, responses
from workers.engines.vllm import start
from workers.engines.vllm.adapters import Adapters, make_room
from workers.engines.vllm.arguments import default_arguments, fit_images_to_cpu, own_arguments
from workers.engines.vllm.handlers import Handlers
from workers.messages import (
    MAX_SLOTS,
    Feature,
    Lease,
    LeasedRequest,
    ModelSpec,
    OwnArguments,
    Telemetry,
)
from workers.meter import Meter

log = logging.getLogger(__name__)

# These log a request's errors with the text that caused them.
_PROMPT_LEAKING_LOGGERS = ("entrypoints", "parser", "reasoning", "renderers", "tool_parsers")


class VllmEngine:
    def __init__(self, arguments: list[str], *, has_gpu: bool) -> None:
        self._arguments = default_arguments(has_gpu=has_gpu) + arguments
        self._has_gpu = has_gpu
        self._engine: Any = None
        self._handlers: Handlers | None = None
        self._adapters: Adapters | None = None
        self._takes_adapters = "--no-enable-lora" not in arguments
        self._cores: list[BaseProcess] = []
        self._meter = Meter()
        self._steps = 0
        self._cache: dict[str, int | None] = {}
        self._own_arguments: OwnArguments | None = None
        self._last_step = Telemetry()

    async def prepare(self) -> None:
        self._options = await start.prepare(self._arguments, has_gpu=self._has_gpu)
        self._own_arguments = own_arguments(self._options)

    async def load(self, model: ModelSpec) -> None:
        if model.sees_images and not self._has_gpu:
            fit_images_to_cpu(self._options)
        engine, state = await self._start(model)
        if engine.vllm_config.lora_config:
            self._adapters = Adapters(engine, state)
        self._handlers = Handlers(engine, state, model.name)
        self._engine, self._meter = engine, Meter()
        self._cache = _cache_sizes(engine.vllm_config.cache_config)
        self._cores = multiprocessing.active_children()
        for name in _PROMPT_LEAKING_LOGGERS:
            logging.getLogger(f"vllm.{name}").setLevel(logging.CRITICAL)

    async def answer(self, lease: Lease, request: LeasedRequest) -> Answer:
        if lease.endpoint == RESPONSES:
            return await responses.answer_by_chat(self, lease, request)
        if self._handlers is None:
            raise RuntimeError("The model is not loaded.")
        if not lease.adapter:
            with self._meter.request():
                return await self._handlers.answer(lease, request)
        if self._adapters is None:
            raise UnavailableError
        name = await self._adapters.name_of(lease.adapter)
        with self._meter.request():
            body, usage = await self._handlers.answer(lease, request, adapter=name)
        return body | {"model": lease.adapter.name}, usage

    def room(self) -> int:
        return MAX_SLOTS

    def features(self) -> list[Feature]:
        agreed = self._handlers.token_id_check.features if self._handlers else []
        return [
            Feature.SCORES,
            Feature.TOKEN_IDS,
            *agreed,
            *[Feature.ADAPTERS] * self._takes_adapters,
        ]

    def is_dead(self) -> bool:
        return self._engine is not None and bool(self._engine.errored)

    def progress(self) -> float:
        # A download has time limits of its own, and is no hang.
        return time.monotonic() if self._adapters and self._adapters.is_loading else self._steps

    def telemetry(self) -> Telemetry:
        if self._engine is None:
            return Telemetry(own_arguments=self._own_arguments)
        if not self._meter.in_flight:
            # vLLM takes no step while idle, so its last stats may predate an abort.
            self._last_step = Telemetry(running=0, waiting=0, kv_usage=0.0)
        lora = self._engine.vllm_config.lora_config
        return msgspec.structs.replace(
            self._last_step,
            in_flight=self._meter.in_flight,
            counters=self._meter.read(),
            own_arguments=self._own_arguments,
            adapter_rank=lora.max_lora_rank if lora else None,
            missing_adapters=self._adapters.missing if self._adapters else [],
            **self._cache,
        )

    def close(self) -> None:
        # SIGKILL: the engine has no state to save, and a hung one could not stop cleanly.
        for core in {*self._cores, *multiprocessing.active_children()}:
            if core.pid:
                # The group holds the core's children, even after the core has died.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(core.pid, signal.SIGKILL)
            core.kill()
            core.join(5)
        if self._adapters:
            self._adapters.close()

    async def _start(self, model: ModelSpec) -> tuple[Any, Any]:
        """Starts vLLM with room for the model's adapters or, if it cannot, for the model alone."""
        if model.adapter_rank and self._takes_adapters:
            options = copy.deepcopy(self._options)
            make_room(options, model.adapter_rank)
            try:
                return await start.load(options, model, self._record_step)
            except SetupError as error:
                log.error("%s Trying without adapters, whose jobs will wait.", error)
                self._takes_adapters = False
        return await start.load(self._options, model, self._record_step)

    def _record_step(self, stats: Any, iteration: Any) -> None:
        self._steps += 1
        # A step with no output is part of a long prompt, whose tokens are counted at its end.
        if iteration is not None:
            self._meter.record(
                input_tokens=iteration.prompt_token_stats.computed,
                cached_tokens=iteration.prompt_token_stats.cached_tokens,
                output_tokens=iteration.num_generation_tokens,
                preemptions=iteration.num_preempted_reqs,
            )
        if stats is not None:
            self._last_step = Telemetry(
                running=stats.num_running_reqs,
                waiting=stats.num_waiting_reqs,
                kv_usage=min(max(stats.kv_cache_usage, 0.0), 1.0),
            )


def _cache_sizes(config: Any) -> dict[str, int | None]:
    """The KV cache's fields of `Telemetry`. An embedding model may have no such cache."""
    if (config.num_gpu_blocks or 0) <= 1:
        return {}
    return {
        "kv_tokens": config.num_gpu_blocks * config.block_size,
        "kv_block_tokens": config.block_size if config.enable_prefix_caching else None,
    }
