"""vLLM's own `run-batch` on an engine that stays loaded, for `inferenceflow benchmark engine`.

Arguments: a folder, a `ModelSpec` as JSON, and vLLM's arguments. Each `input.jsonl` that appears in
the folder is run into `output.jsonl` on a cold prefix cache, and is then replaced by `seconds`.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path
from typing import NoReturn
from unittest import mock

import msgspec

from workers import hardware
from workers.engines.vllm import setup
from workers.engines.vllm.arguments import default_arguments, model_arguments
from workers.messages import ModelSpec


def _parse(folder: Path, model: ModelSpec, arguments: list[str]) -> argparse.Namespace:
    has_gpu = bool(hardware.visible_gpus())
    setup.set_environment(has_gpu=has_gpu)

    from vllm.entrypoints.launchers.run_batch import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    files = ["-i", str(folder / "input.jsonl"), "-o", str(folder / "output.jsonl")]
    given = [*files, *default_arguments(has_gpu=has_gpu), *arguments]
    options: argparse.Namespace = make_arg_parser(FlexibleArgumentParser()).parse_args(given)
    vars(options).update(model_arguments(model))
    return options


async def _serve(folder: Path, options: argparse.Namespace) -> NoReturn:
    from vllm.entrypoints.launchers import run_batch
    from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client

    # As a server, like a worker's engine, or vLLM would give it smaller batches on a GPU.
    async with build_async_engine_client(options) as engine:
        # Building the handlers is part of the start, which is not timed.
        handlers = await run_batch.build_endpoint_registry(engine, options)
        with mock.patch.object(run_batch, "build_endpoint_registry", return_value=handlers):
            while True:
                while not (folder / "input.jsonl").exists():
                    await asyncio.sleep(0.25)
                if not await engine.reset_prefix_cache():
                    sys.exit("vLLM would not empty its prefix cache.")
                began = time.perf_counter()
                await run_batch.run_batch(engine, options)
                (folder / "seconds").write_text(str(time.perf_counter() - began))
                (folder / "input.jsonl").unlink()


if __name__ == "__main__":
    path, spec = Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=ModelSpec)
    asyncio.run(_serve(path, _parse(path, spec, sys.argv[3:])))
