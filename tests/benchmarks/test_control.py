import json

import pytest

from experiments.benchmarks.embeddings import cyrillic_lines
from inferenceflow.stack.options import CPU_MODEL


@pytest.mark.slow
def test_a_rehearsal_gives_every_row(cli):
    rehearsal = ("--percent", 1, "--rounds", 1, "--model", CPU_MODEL, "--worker-rate", 100)

    command = cli("benchmark", "control", *rehearsal, "--json")

    assert command.code == 0, command.stderr
    figures = json.loads(command.stdout)
    rates, peaks = figures.pop("throughput"), figures.pop("file_peak_megabytes")
    assert rates["ratio"] == rates["requests_per_second"][0] / rates["celery_tasks_per_second"][0]
    assert rates["cpu_ms_per_request"]["dispatcher"] > 0
    assert peaks.keys() >= {"web", "control", "dispatcher", "postgres", "redis", "workers"}
    fleet, slow = figures.pop("fleet"), figures.pop("slow_worker")
    assert 0 < fleet["running_requests_per_second"][0] < fleet["limit_requests_per_second"] == 200
    assert fleet["idle_cores"].keys() == peaks.keys()
    assert slow["ratio"] == slow["seconds_with"][0] / slow["seconds_without"][0]
    vectors, large = figures.pop("embeddings"), figures.pop("large_lines")
    assert (vectors["dimensions"], len(vectors["requests_per_second"])) == (1024, 1)
    assert (large["lines"], large["answered"], large["status"]) == (2, 2, "completed")
    assert large["peak_megabytes"]["dispatcher"] > 0
    small = figures.pop("small_batches")
    assert (small["batches"], small["seconds"] > small["creating_seconds"] > 0) == (10, True)
    calls, background = figures.pop("waiting_calls"), figures.pop("background")
    assert calls["ratio"]["median"] == calls["call_seconds"][0] / calls["status_seconds"][0]
    assert background["responses_per_second"][0] > 0
    held_open = figures.pop("open_calls")
    assert (held_open["waiting_calls"], held_open["transfers"]) == (5, 4)
    codes = list(figures.pop("image_limits")["codes"].values())
    assert codes.count("accepted") == 1
    photos = figures.pop("images")
    assert (photos["images"]["ratio"], photos["peak_megabytes"].keys()) == (10, peaks.keys())
    assert len(figures) == 5
    assert all(row["ratio"] == row["large"] / row["small"] > 0 for row in figures.values())


def test_large_lines_differ_and_have_2_4_megabytes():
    lines = list(cyrillic_lines("model", 2))

    assert [len(line) for line in lines] == pytest.approx([2_400_000] * 2, rel=0.01)
    assert json.loads(lines[0])["body"] != json.loads(lines[1])["body"]
