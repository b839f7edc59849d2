"""vLLM's `run-batch` or `LLM` class on an engine that stays loaded, for `benchmark engine`.

Arguments: `run-batch` or `LLM`, a folder, a `ModelSpec` as JSON, and vLLM's arguments. A file named
`ready` appears in the folder when the engine has loaded. Each `input.jsonl` that then appears is
run into `output.jsonl` on a cold prefix cache, and is replaced by `seconds`.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import msgspec

from workers import hardware
from workers.engines.vllm import setup
from workers.engines.vllm.arguments import default_arguments, model_arguments, parser_arguments
from workers.messages import ModelSpec

_POLL_SECONDS = 0.25


def _parse(folder: Path, model: ModelSpec, arguments: list[str]) -> argparse.Namespace:
    has_gpu = bool(hardware.visible_gpus())
    setup.set_environment(has_gpu=has_gpu)

    from vllm.entrypoints.launchers.run_batch import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    files = ["-i", str(folder / "input.jsonl"), "-o", str(folder / "output.jsonl")]
    given = [*files, *default_arguments(has_gpu=has_gpu), *arguments]
    parser = make_arg_parser(FlexibleArgumentParser())
    # As in a worker, the model decides these unless the arguments do.
    parser.set_defaults(
        enable_auto_tool_choice=True, tokenizer_mode=model.tokenizer_mode, **parser_arguments(model)
    )
    options: argparse.Namespace = parser.parse_args(given)
    vars(options).update(model_arguments(model))
    return options


@contextlib.contextmanager
def _timed(folder: Path, *, cache_is_empty: bool) -> Iterator[None]:
    if not cache_is_empty:
        sys.exit("vLLM would not empty its prefix cache.")
    began = time.perf_counter()
    yield
    (folder / "seconds").write_text(str(time.perf_counter() - began))
    (folder / "input.jsonl").unlink()


async def _serve_run_batch(folder: Path, options: argparse.Namespace) -> NoReturn:
    from vllm.entrypoints.launchers import run_batch
    from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client

    # Built as a server, like a worker's engine, or vLLM would use smaller batches on a GPU.
    async with build_async_engine_client(options) as engine:
        # Building the handlers is part of the start, which is not timed.
        handlers = await run_batch.build_endpoint_registry(engine, options)
        (folder / "ready").touch()
        with mock.patch.object(run_batch, "build_endpoint_registry", return_value=handlers):
            while True:
                while not (folder / "input.jsonl").exists():
                    await asyncio.sleep(_POLL_SECONDS)
                with _timed(folder, cache_is_empty=await engine.reset_prefix_cache()):
                    await run_batch.run_batch(engine, options)


def _serve_llm(folder: Path, options: argparse.Namespace, *, embeds: bool) -> NoReturn:
    """Runs each file as a plain script would: read it, make one call, write the answers."""
    from vllm import LLM, EngineArgs

    options.disable_log_stats = True  # The class's own default.
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(options))
    (folder / "ready").touch()
    while True:
        while not (folder / "input.jsonl").exists():
            time.sleep(_POLL_SECONDS)
        with (
            _timed(folder, cache_is_empty=llm.reset_prefix_cache()),
            (folder / "input.jsonl").open() as lines,
            (folder / "output.jsonl").open("wb") as output,
        ):
            bodies = [json.loads(line)["body"] for line in lines]
            for answer in (_embed if embeds else _chat)(llm, bodies):
                output.write(msgspec.json.encode({"response": {"body": answer}}) + b"\n")


def _chat(llm: Any, bodies: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the answers. Lines differ only in their messages, so the first sets the parameters."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    first = ChatCompletionRequest(**bodies[0])
    parameters = first.to_sampling_params(bodies[0]["max_tokens"], {})
    chats, switches = [body["messages"] for body in bodies], first.chat_template_kwargs
    for result in llm.chat(chats, parameters, use_tqdm=False, chat_template_kwargs=switches):
        (choice,) = result.outputs
        usage = {
            "prompt_tokens": len(result.prompt_token_ids),
            "completion_tokens": len(choice.token_ids),
            "prompt_tokens_details": {"cached_tokens": result.num_cached_tokens},
        }
        yield {"text": choice.text, "usage": usage}


def _embed(llm: Any, bodies: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    inputs = [body["input"] for body in bodies]
    groups = [[given] if isinstance(given, str) else given for given in inputs]
    results = iter(llm.embed([text for texts in groups for text in texts], use_tqdm=False))
    for texts in groups:
        own = list(itertools.islice(results, len(texts)))
        usage = {"prompt_tokens": sum(len(result.prompt_token_ids) for result in own)}
        yield {"data": [result.outputs.embedding for result in own], "usage": usage}


def main(mode: str, folder_name: str, spec: str, *arguments: str) -> NoReturn:
    folder, model = Path(folder_name), msgspec.json.decode(spec, type=ModelSpec)
    options = _parse(folder, model, list(arguments))
    if mode == "LLM":
        _serve_llm(folder, options, embeds=bool(model.embedding_size))
    asyncio.run(_serve_run_batch(folder, options))


if __name__ == "__main__":
    main(*sys.argv[1:])
