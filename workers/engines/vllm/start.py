"""Starting vLLM's engine in a child process, and its OpenAI handlers in this one."""

import argparse
import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from workers.engines import SetupError
from workers.engines.vllm import parsers, setup
from workers.engines.vllm.arguments import apply_model, parse_arguments
from workers.engines.vllm.errors import gist
from workers.messages import ModelSpec

log = logging.getLogger(__name__)


async def prepare(arguments: list[str], *, has_gpu: bool) -> argparse.Namespace:
    setup.set_environment(has_gpu=has_gpu)
    try:
        return await asyncio.to_thread(parse_arguments, arguments)
    except (ImportError, OSError) as error:
        raise SetupError(f"vLLM cannot start ({gist(error)}): install it again.") from error


async def load(
    options: argparse.Namespace, model: ModelSpec, on_step: Callable[[Any, Any], None]
) -> tuple[Any, SimpleNamespace]:
    """Returns the engine, and the state in which vLLM keeps its handlers."""
    apply_model(options, model)
    try:
        engine = await asyncio.to_thread(_start_engine, options, on_step)
        state = await _create_handlers(engine, options)
        parsers.correct_chat_handler(state, options, model)
        return engine, state
    except Exception as error:
        log.exception("vLLM did not start.")
        raise SetupError(
            f"vLLM cannot load {model.repository} ({gist(error)}): check the log above, the "
            "free memory, the engine arguments and, for a gated model, HF_TOKEN."
        ) from error


async def _create_handlers(engine: Any, options: argparse.Namespace) -> SimpleNamespace:
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state

    state = SimpleNamespace(
        openai_serving_chat=None, openai_serving_completion=None, serving_embedding=None
    )
    await init_app_state(engine, state, options, await engine.get_supported_tasks())
    return state


def _start_engine(options: argparse.Namespace, on_step: Callable[[Any, Any], None]) -> Any:
    import vllm.entrypoints.generate.api_router
    import vllm.entrypoints.launchers.api_server.app_state
    import vllm.entrypoints.pooling.factories  # noqa: F401
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.engine.async_llm_engine import AsyncLLMEngine
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.metrics.loggers import StatLoggerBase

    class StepLogger(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
            pass

        def record(self, scheduler_stats: Any, iteration_stats: Any, **kwargs: Any) -> None:
            on_step(scheduler_stats, iteration_stats)

        def log_engine_initialized(self) -> None:
            pass

    if options.tool_parser_plugin:
        ToolParserManager.import_tool_parser(options.tool_parser_plugin)
    if options.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(options.reasoning_parser_plugin)
    EngineCoreProc.run_engine_core = _run_tethered_core
    return AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs.from_cli_args(options),
        usage_context=UsageContext.OPENAI_API_SERVER,  # It picks the batch sizes that suit a GPU.
        stat_loggers=[StepLogger],
    )


def _run_tethered_core(*args: Any, **kwargs: Any) -> None:
    """Runs in vLLM's child process, which would outlive a killed worker and keep its GPU."""
    from vllm.v1.engine.core import EngineCoreProc

    def follow_the_worker() -> None:
        if worker := multiprocessing.parent_process():
            worker.join()
            os.killpg(0, signal.SIGKILL)

    # In a group of its own it also misses the terminal's Ctrl-C, so the worker can drain.
    os.setpgid(0, 0)
    threading.Thread(target=follow_the_worker, daemon=True).start()
    EngineCoreProc.run_engine_core(*args, **kwargs)
