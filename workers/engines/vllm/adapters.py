"""Fetches LoRA adapters as their requests come, and adds them to the running engine."""

import argparse
import asyncio
import itertools
import logging
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from workers.engines import RejectedError, UnavailableError
from workers.engines.vllm.errors import summary
from workers.messages import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MAX_LISTED_ADAPTERS,
    AdapterSpec,
    adapter_digest,
)

log = logging.getLogger(__name__)

RANKS = (16, 32, 64, 128, 256, 320, 512)  # vLLM's choices, from its default up.
ADAPTERS_IN_A_STEP = 8  # Unless --max-loras sets more than 1. Others' requests wait in the engine.
RETRY_SECONDS = 60


def make_room(options: argparse.Namespace, rank: int) -> None:
    """Sets vLLM's options so that it can run adapters of this rank."""
    options.enable_lora = True
    options.max_lora_rank = max(options.max_lora_rank, min(r for r in RANKS if r >= rank))
    if options.max_loras == 1:
        options.max_loras = min(ADAPTERS_IN_A_STEP, options.max_cpu_loras or ADAPTERS_IN_A_STEP)
    options.max_cpu_loras = options.max_cpu_loras or 4 * options.max_loras


class Adapters:
    def __init__(self, engine: Any, state: Any) -> None:
        """`state` is vLLM's app state, whose handlers look adapters up by name."""
        self._engine, self._by_name = engine, state.openai_serving_models.lora_requests
        self._loads: dict[AdapterSpec, asyncio.Task[str]] = {}
        self._retry_at: dict[AdapterSpec, float] = {}
        self._numbers = itertools.count(10**6)  # Above those of the operator's --lora-modules.
        self._copies = tempfile.TemporaryDirectory(prefix="inferenceflow-adapters-")

    @property
    def is_loading(self) -> bool:
        return not all(load.done() for load in self._loads.values())

    @property
    def missing(self) -> list[int]:
        """The ids of the adapters that this host could not get lately."""
        now = time.monotonic()
        return [each.id for each, at in self._retry_at.items() if at > now][-MAX_LISTED_ADAPTERS:]

    async def name_of(self, adapter: AdapterSpec) -> str:
        """The name under which the engine has this revision of the adapter, once it is loaded."""
        if self._retry_at.get(adapter, float("inf")) <= time.monotonic():
            del self._retry_at[adapter], self._loads[adapter]
        if adapter not in self._loads:
            self._loads[adapter] = asyncio.create_task(self._load(adapter))
        return await asyncio.shield(self._loads[adapter])

    def close(self) -> None:
        self._copies.cleanup()

    async def _load(self, adapter: AdapterSpec) -> str:
        from vllm.lora.request import LoRARequest

        try:
            folder = await asyncio.to_thread(_fetch, adapter, Path(self._copies.name))
        except Exception as error:  # The hub's errors vary between releases.
            log.error(
                "Cannot get the adapter %s (%s): its jobs wait.", adapter.name, summary(error)
            )
            self._retry_at[adapter] = time.monotonic() + RETRY_SECONDS
            raise UnavailableError from None
        number = next(self._numbers)
        request = LoRARequest(f"adapter {number}", number, str(folder))
        try:
            await self._engine.add_lora(request)
        except Exception as error:
            log.error("vLLM cannot load the adapter %s: %s.", adapter.name, summary(error))
            await self._engine.remove_lora(number)  # It may be half added.
            message = "This adapter does not fit its base model. The operator can see why."
            raise RejectedError(message, status_code=500) from None
        log.info("Loaded the adapter %s.", adapter.name)
        self._by_name[request.lora_name] = request
        return str(request.lora_name)


def _fetch(adapter: AdapterSpec, copies: Path) -> Path:
    """A folder with the adapter's files. It must not change, since vLLM may read it again."""
    from huggingface_hub import hf_hub_download

    names = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
    if not Path(adapter.repository).is_absolute():
        paths = [hf_hub_download(adapter.repository, n, revision=adapter.revision) for n in names]
        return Path(paths[0]).parent
    folder = copies / str(adapter.id)
    folder.mkdir(exist_ok=True)
    for name in names:
        shutil.copyfile(Path(adapter.repository, name), folder / name)
    if adapter_digest(folder) != adapter.revision:
        raise ValueError(f"{adapter.repository} has changed since it was registered")
    return folder
