"""The arguments that vLLM is started with: ours, the operator's and the served model's."""

import argparse
from pathlib import Path
from typing import NoReturn

from workers.engines import SetupError
from workers.engines.vllm.errors import gist
from workers.messages import ModelSpec

_ARGUMENTS = [
    "--enable-prompt-tokens-details",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    # Left free to, a model may pad its JSON with whitespace up to the output limit, at a price.
    '--structured-outputs-config={"backend":"xgrammar","disable_any_whitespace":true}',
]
_CPU_ARGUMENTS = ["--dtype=float32", "--enforce-eager"]

# Jobs are counted, priced and promised by the served model, so the operator cannot change these.
PINNED = (
    "model",
    "model_tag",
    "served_model_name",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "max_model_len",
)


def default_arguments(*, has_gpu: bool) -> list[str]:
    """These go before the operator's own, which therefore win."""
    return _ARGUMENTS + ([] if has_gpu else _CPU_ARGUMENTS)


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
    for name in PINNED:
        if getattr(options, name) != parser.get_default(name):
            flag = name.removesuffix("_tag").replace("_", "-")
            raise SetupError(f"The served model decides vLLM's --{flag}: drop that argument.")
    return options


def model_arguments(model: ModelSpec) -> dict[str, object]:
    is_folder = Path(model.repository).is_absolute()
    if is_folder and not Path(model.repository).is_dir():
        raise SetupError(
            f"The model's folder {model.repository} is not on this host: copy it to that path."
        )
    return {
        "model": model.repository,
        "served_model_name": [model.name],
        "max_model_len": model.context_length,
        "revision": None if is_folder else model.revision,
        "tokenizer_revision": None if is_folder else model.tokenizer_revision,
    }
