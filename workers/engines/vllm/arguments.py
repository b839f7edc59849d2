"""Merges vLLM's arguments from our defaults, the operator and the served model."""

import argparse
import itertools
from pathlib import Path
from typing import NoReturn

from workers.engines import SetupError
from workers.engines.vllm.errors import summary
from workers.messages import ModelSpec, OwnArguments

_ARGUMENTS = [
    "--enable-prompt-tokens-details",
    # Otherwise a model may pad its JSON with billed whitespace up to the output limit.
    '--structured-outputs-config={"backend":"xgrammar","disable_any_whitespace":true}',
]
_CPU_ARGUMENTS = ["--dtype=float32", "--enforce-eager"]
_CPU_IMAGE_STEP_TOKENS = 256

# A placeholder for a parser that the operator has not named, until the model is known.
_BY_MODEL = "by-model"
_PARSERS = ("tool_call_parser", "reasoning_parser")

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
    """Our default arguments. They come before the operator's, which therefore override them."""
    return _ARGUMENTS + ([] if has_gpu else _CPU_ARGUMENTS)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def reject(message: str) -> NoReturn:
        raise SetupError(f"vLLM refuses the arguments after `--` ({message}): correct them.")

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = reject
    try:
        options = _parse_over_defaults(parser, arguments)
        validate_parsed_serve_args(options)
    except (TypeError, ValueError, OSError) as error:
        reject(summary(error))
    for name in PINNED:
        if getattr(options, name) != parser.get_default(name):
            flag = name.removesuffix("_tag").replace("_", "-")
            raise SetupError(f"The served model decides vLLM's --{flag}: drop that argument.")
    return options


def _parse_over_defaults(parser: argparse.ArgumentParser, given: list[str]) -> argparse.Namespace:
    """Parses with our flags as defaults, since a flag would override a `--config` file."""
    ours = list(itertools.takewhile((_ARGUMENTS + _CPU_ARGUMENTS).__contains__, given))
    parser.set_defaults(**vars(parser.parse_args(ours)))
    parser.set_defaults(enable_auto_tool_choice=True, **dict.fromkeys(_PARSERS, _BY_MODEL))
    # vLLM would accept `--config=FILE`, and not read the file.
    words = (w.split("=", 1) if w.startswith("--config=") else [w] for w in given[len(ours) :])
    options = parser.parse_args(list(itertools.chain.from_iterable(words)))
    nested = options.structured_outputs_config.reasoning_parser
    if nested and options.reasoning_parser == _BY_MODEL:
        options.reasoning_parser = nested
    options.own_arguments = {name for name in _PARSERS if getattr(options, name) != _BY_MODEL}
    return options


def own_arguments(options: argparse.Namespace) -> OwnArguments | None:
    """What the control plane must know about the operator's arguments, or None if nothing."""
    defaults = options.default_chat_template_kwargs or {}
    thinks = defaults.get("enable_thinking", defaults.get("thinking"))
    own = OwnArguments(
        tool_parser="tool_call_parser" in options.own_arguments,
        chat_template=bool(options.chat_template),
        thinks_by_default=None if thinks is None else bool(thinks),
    )
    return own if own != OwnArguments() else None


def apply_model(options: argparse.Namespace, model: ModelSpec) -> None:
    """Sets the served model's options, and its parsers unless the operator has named some."""
    parsers = parser_arguments(model)
    vars(options).update(model_arguments(model))
    vars(options).update({k: v for k, v in parsers.items() if k not in options.own_arguments})
    if options.tokenizer_mode == "auto":
        options.tokenizer_mode = model.tokenizer_mode


def fit_images_to_cpu(options: argparse.Namespace) -> None:
    """A CPU takes up to a minute for an image, so a step of several would look like a hang."""
    options.skip_mm_profiling = True
    if options.max_num_batched_tokens is None:
        options.max_num_batched_tokens = max(_CPU_IMAGE_STEP_TOKENS, options.max_num_seqs or 0)


def parser_arguments(model: ModelSpec) -> dict[str, str]:
    return {
        # vLLM needs some parser to force a call, and constrains the model to its format.
        "tool_call_parser": model.tool_parser or "hermes",
        "reasoning_parser": model.reasoning_parser or "",
    }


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
