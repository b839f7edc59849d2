"""The baselines: vLLM's `run-batch` and `LLM` class, each in a process beside the stack."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from billing.errors import DomainError
from experiments.benchmarks.cpu import cpu_seconds
from experiments.benchmarks.harness import wait_while_running
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import PYTHON
from inferenceflow.stack.stack import Stack
from scheduling.models import ServedModel

RUN_BATCH = "run-batch"
LLM_CLASS = "LLM"


class TimedRun(NamedTuple):
    seconds: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cpu_seconds: Mapping[str, float] = {}  # Of each process.


class Baseline(Process):
    def __init__(
        self, name: str, stack: Stack, model: ServedModel, engine_args: Sequence[str]
    ) -> None:
        """`name` is RUN_BATCH or LLM_CLASS."""
        self._folder = stack.home.path / "baselines" / name
        self._folder.mkdir(parents=True, exist_ok=True)
        spec = msgspec.json.encode(model.current_revision.spec).decode()
        command = [*PYTHON, "workers.engines.vllm.baseline", name, str(self._folder), spec]
        super().__init__(name, [*command, *engine_args], logs=stack.home.logs, stop_seconds=1)

    def start(self) -> None:
        (self._folder / "ready").unlink(missing_ok=True)
        super().start()

    def wait_until_loaded(self) -> None:
        wait_while_running([self], (self._folder / "ready").exists)

    def run(self, lines: Iterable[bytes]) -> TimedRun:
        staged, waiting = self._folder / "draft", self._folder / "input.jsonl"
        with staged.open("wb") as file:
            file.writelines(lines)
        with cpu_seconds([], front_end=self) as cpu:
            staged.rename(waiting)
            wait_while_running([self], lambda: not waiting.exists())
        with (self._folder / "output.jsonl").open() as output:
            usages = [self._usage(line) for line in output]
        input_tokens, output_tokens, cached_tokens = map(sum, zip(*usages, strict=True))
        seconds = float((self._folder / "seconds").read_text())
        return TimedRun(seconds, input_tokens, output_tokens, cached_tokens, cpu)

    def _usage(self, text: str) -> tuple[int, int, int]:
        line = json.loads(text)
        if line.get("error"):
            raise DomainError(f"{self.name} refused a request: {line['error']}")
        usage = line["response"]["body"]["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return usage["prompt_tokens"], usage.get("completion_tokens") or 0, cached or 0
