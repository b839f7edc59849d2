"""vLLM's own batch runner, in a process beside the stack."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from billing.errors import DomainError
from experiments.benchmarks.bench import wait_while_running
from inferenceflow.stack.part import Part
from inferenceflow.stack.services import PYTHON
from inferenceflow.stack.stack import Stack
from scheduling.models import ServedModel


class Run(NamedTuple):
    seconds: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class Baseline(Part):
    def __init__(self, stack: Stack, model: ServedModel, engine_args: Sequence[str]) -> None:
        self._folder = stack.home.path / "baseline"
        self._folder.mkdir(exist_ok=True)
        spec = msgspec.json.encode(model.current_revision.spec).decode()
        command = [*PYTHON, "workers.engines.vllm.baseline", str(self._folder), spec, *engine_args]
        super().__init__("run-batch", command, logs=stack.home.logs, stop_seconds=1)

    def run(self, lines: Iterable[bytes]) -> Run:
        draft, waiting = self._folder / "draft", self._folder / "input.jsonl"
        with draft.open("wb") as file:
            file.writelines(lines)
        draft.rename(waiting)
        wait_while_running([self], lambda: not waiting.exists())
        with (self._folder / "output.jsonl").open() as output:
            usages = [_usage(line) for line in output]
        seconds = float((self._folder / "seconds").read_text())
        return Run(seconds, *map(sum, zip(*usages, strict=True)))


def _usage(text: str) -> tuple[int, int, int]:
    line = json.loads(text)
    if line["error"]:
        raise DomainError(f"run-batch refused a request: {line['error']}")
    usage = line["response"]["body"]["usage"]
    cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return usage["prompt_tokens"], usage["completion_tokens"], cached
