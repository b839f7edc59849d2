"""How the time and memory of `inferenceflow run` grow with its table, in each format.

Run it as `python -m experiments.benchmarks.tables`. It measures the client's own work: it reads
the table, writes the requests, and joins made-up outcomes to the rows. No service takes part.
"""

import json
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inferenceflow.client import inputs, writing
from inferenceflow.client.table_file import TableFile
from inferenceflow.output.formats import table
from inferenceflow.tables import formats
from inferenceflow.tables.frames import frame_of
from inferenceflow.tables.outcomes import custom_id
from inferenceflow.tables.results import Results
from inferenceflow.tables.task import Task

ROWS = (10_000, 100_000)
FORMATS = ("csv", "jsonl", "parquet", "xlsx")
_SCHEMA = {"properties": {"label": {"type": "string"}, "score": {"type": "integer"}}}
_COLUMNS = ("FORMAT", "SECONDS", "RATIO", "PEAK MB", "RATIO")


def main() -> None:
    rows = []
    for format in FORMATS:
        (small_s, small_mb), (large_s, large_mb) = (_measure(format, count) for count in ROWS)
        seconds = [f"{small_s:.1f} to {large_s:.1f}", f"{large_s / small_s:.1f}"]
        memory = [f"{small_mb:.0f} to {large_mb:.0f}", f"{large_mb / small_mb:.2f}"]
        rows.append([format, *seconds, *memory])
    print(f"{ROWS[0]:,} against {ROWS[1]:,} rows\n{table(_COLUMNS, rows, left=1)}")


def _measure(format: str, count: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"rows.{format}")
        _in_new_process(_generate, path, count)
        return _in_new_process(_run, path)


def _in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _generate(path: Path, count: int) -> None:
    """Write a table whose rows each have a different text of 250 characters, and its outcomes."""
    randbytes = random.Random(0).randbytes
    frame = frame_of([{"id": n, "text": randbytes(100).hex(" ", 2)} for n in range(count)])
    with path.open("wb") as file:
        results = Results(frame, [], ((row, []) for row in frame.rows()), print)
        formats.write(results, file, path.suffix[1:])
    choice = {"message": {"content": '{"label": "good", "score": 4}'}, "finish_reason": "stop"}
    with path.with_name("outcomes").open("w") as lines:
        for number in range(1, count + 2):
            outcome = {"custom_id": custom_id(number), "response": {"body": {"choices": [choice]}}}
            lines.write(json.dumps(outcome) + "\n")


def _run(path: Path) -> tuple[float, float]:
    """Return the seconds taken, and the process's peak memory in megabytes."""
    began, folder = time.monotonic(), path.parent
    batch = TableFile(path=path, task=Task(prompt="Rate: {text}", schema=_SCHEMA)).open(
        folder, warn=print
    )
    inputs.of_table(batch, "requests", folder).file.fill_in_model("model")
    with (folder / "results").open("wb") as file:
        writing.write(
            file, path.suffix[1:], requests=(), results=[folder / "outcomes"], table=batch
        )
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.monotonic() - began, int(peak_kib) * 1024 / 1e6


if __name__ == "__main__":
    main()
