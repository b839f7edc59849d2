"""Starts vLLM's engine in a child process, and its OpenAI handlers in this one."""

import argparse
import asyncio
import functools
import logging
import tempfile
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from workers import hardware
from workers.engines import SetupError, TemporaryError
from workers.engines.vllm import children, overheads, parsers, setup
from workers.engines.vllm.arguments import apply_model, parse_arguments
from workers.engines.vllm.errors import Failure, summary
from workers.engines.vllm.gpu_lock import lock_gpus
from workers.messages import ModelSpec
from workers.vllm_flags import VllmFlags

log = logging.getLogger(__name__)

RETRY_SECONDS = (5, 20)  # The delays before retrying a load after a TemporaryError.


async def prepare(arguments: list[str], *, has_gpu: bool) -> argparse.Namespace:
    setup.set_environment(has_gpu=has_gpu)
    try:
        return await asyncio.to_thread(parse_arguments, arguments)
    except (ImportError, OSError) as error:
        raise SetupError(f"vLLM cannot start ({summary(error)}): install it again.") from error


async def load(
    options: argparse.Namespace, model: ModelSpec, on_step: Callable[[Any, Any], None]
) -> tuple[Any, SimpleNamespace]:
    """Loads the model, with retries. Returns the engine and the app state with its handlers."""
    apply_model(options, model)
    for pause in RETRY_SECONDS:
        try:
            return await _load_once(options, model, on_step)
        except TemporaryError as error:
            log.warning("%s Trying again in %g s.", error, pause)
            await asyncio.sleep(pause)
    return await _load_once(options, model, on_step)


async def _load_once(
    options: argparse.Namespace, model: ModelSpec, on_step: Callable[[Any, Any], None]
) -> tuple[Any, SimpleNamespace]:
    gpus = await asyncio.to_thread(_gpus_used, options)
    async with lock_gpus(gpus):
        with tempfile.TemporaryDirectory(prefix="inferenceflow-") as folder:
            failure_file = Path(folder, "failure.json")
            engine = None
            try:
                engine = await asyncio.to_thread(_start_engine, options, on_step, failure_file)
                state = await _create_handlers(engine, options)
                parsers.correct_chat_handler(state, options, model)
                return engine, state
            except Exception as error:
                log.exception("vLLM did not start.")
                if engine is not None:  # Or it would hold the memory that the next try needs.
                    await asyncio.to_thread(engine.shutdown)
                failure = Failure.read(failure_file) or Failure.of(error)
                raise failure.as_error(model.repository) from error


def _gpus_used(options: argparse.Namespace) -> list[str]:
    flags = VllmFlags(
        **{each.name: getattr(options, each.name, None) for each in fields(VllmFlags)}
    )
    visible = [gpu.uuid for gpu in hardware.visible_gpus()]
    return visible[: flags.gpu_count(len(visible)) or 1]


async def _create_handlers(engine: Any, options: argparse.Namespace) -> SimpleNamespace:
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state

    state = SimpleNamespace(
        openai_serving_chat=None,
        openai_serving_completion=None,
        serving_embedding=None,
        serving_scores=None,
    )
    await init_app_state(engine, state, options, await engine.get_supported_tasks())
    return state


def _start_engine(
    options: argparse.Namespace, on_step: Callable[[Any, Any], None], failure_file: Path
) -> Any:
    """Starts the engine. A child process that fails writes the cause to `failure_file`."""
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
    EngineCoreProc.run_engine_core = functools.partial(children.run_engine_core, failure_file)
    engine = AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs.from_cli_args(options),
        usage_context=UsageContext.OPENAI_API_SERVER,  # It picks the batch sizes that suit a GPU.
        stat_loggers=[StepLogger],
    )
    overheads.trim(engine)
    return engine
