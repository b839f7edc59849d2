import json

from inferenceflow.stack.options import CPU_MODEL


def test_a_rehearsal_gives_every_row(cli):
    rehearsal = ("--percent", 1, "--rounds", 1, "--model", CPU_MODEL)

    command = cli("benchmark", "control", *rehearsal, "--json")

    assert command.code == 0, command.stderr
    figures = json.loads(command.stdout)
    rates, peaks = figures.pop("throughput"), figures.pop("file_peak_megabytes")
    assert rates["ratio"] == rates["requests_per_second"][0] / rates["celery_tasks_per_second"][0]
    assert peaks.keys() >= {"web", "control", "dispatcher", "postgres", "redis", "local-1"}
    assert len(figures) == 5
    assert all(row["ratio"] == row["large"] / row["small"] > 0 for row in figures.values())
