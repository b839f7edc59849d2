"""Parsing vLLM's arguments, and starting its engine in a child process."""

import argparse
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from workers.engines import SetupError
from workers.engines.vllm import setup


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise SetupError(f"vLLM refuses the arguments after `--` ({message}): correct them.")

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    try:
        options: argparse.Namespace = parser.parse_args(arguments)
        validate_parsed_serve_args(options)
    except (TypeError, ValueError, OSError) as error:
        refuse(gist(error))
    for name in setup.PINNED:
        if getattr(options, name) != parser.get_default(name):
            flag = name.removesuffix("_tag").replace("_", "-")
            raise SetupError(f"The served model decides vLLM's --{flag}: drop that argument.")
    return options


def start_engine(options: argparse.Namespace, on_step: Callable[[Any, Any], None]) -> Any:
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


def gist(error: BaseException) -> str:
    """The first sentence, without pydantic's preamble."""
    text = " ".join(str(error).split()).rpartition("Value error, ")[2]
    return text.partition(". ")[0][:300].rstrip(".") or type(error).__name__
