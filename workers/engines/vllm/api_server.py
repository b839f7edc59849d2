"""vLLM's OpenAI server with a worker's defaults, for `benchmark server`.

Arguments: a port on loopback, a `ModelSpec` as JSON, and vLLM's arguments.
"""

import asyncio
import sys

import msgspec

from workers import hardware
from workers.engines.vllm import setup
from workers.engines.vllm.arguments import apply_model, default_arguments, parse_arguments
from workers.messages import ModelSpec


def main(port: str, spec: str, *arguments: str) -> None:
    has_gpu = bool(hardware.visible_gpus())
    setup.set_environment(has_gpu=has_gpu)

    from vllm.entrypoints.launchers.api_server.entry import run_server

    address = ["--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"]
    options = parse_arguments([*default_arguments(has_gpu=has_gpu), *arguments, *address])
    apply_model(options, msgspec.json.decode(spec, type=ModelSpec))
    asyncio.run(run_server(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
