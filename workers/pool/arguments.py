"""Splits a pooled worker's command line into one for each of its models."""

import argparse
import shlex
from dataclasses import dataclass
from typing import Any

from workers.engines import SetupError
from workers.pool_messages import MAX_MODELS


@dataclass(frozen=True, slots=True)
class PoolArguments:
    identity: list[str]  # --name and --replicas, which only the pooled worker itself takes.
    by_model: dict[str, list[str]]  # The arguments of each model's worker.


class _AppendInOrder(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.given = [*namespace.given, (option_string, values)]


def split_pool_arguments(arguments: list[str]) -> PoolArguments | None:
    """Returns None for the command line of a worker that is not pooled."""
    given, for_vllm = _split_at_dashes(arguments)
    rest = iter(given)
    # Left on its own, a value that begins with a dash would be taken for an option.
    own = [f"{word}={next(rest, '')}" if word == "--model-args" else word for word in rest]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--pool", action="store_true")
    for flag in ("--model", "--model-args", "--name", "--replicas"):
        parser.add_argument(flag, action=_AppendInOrder, dest="given", default=[])
    try:
        options, common = parser.parse_known_args(own)
    except argparse.ArgumentError:
        return None  # The worker's own parser explains it.
    models = _options_by_model(options.given)
    if not models or not (options.pool or len(models) > 1 or any(models.values())):
        return None
    if not options.pool and len(models) == 1:
        raise SetupError("--model-args is for a pooled worker: add --pool, or drop it.")
    if len(models) > MAX_MODELS:
        raise SetupError(f"A pooled worker may have at most {MAX_MODELS} models.")
    by_model = {}
    for model, words in models.items():
        its_own, its_vllm = _split_at_dashes(words)
        by_model[model] = [f"--model={model}", *common, *its_own, "--", *for_vllm, *its_vllm]
    names = [f"{flag}={value}" for flag, value in options.given if flag in ("--name", "--replicas")]
    return PoolArguments(names, by_model)


def _options_by_model(given: list[tuple[str, str]]) -> dict[str, list[str]]:
    models: dict[str, list[str]] = {}
    last = None
    for flag, value in given:
        if flag == "--model":
            last = models.setdefault(value, [])
        elif flag == "--model-args":
            if last is None or last:
                raise SetupError("Give --model-args once, after the --model that it is for.")
            try:
                last += shlex.split(value)
            except ValueError as error:
                raise SetupError(f"--model-args cannot be read: {str(error).lower()}.") from error
    return models


def _split_at_dashes(words: list[str]) -> tuple[list[str], list[str]]:
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]
