import json
from contextlib import closing
from itertools import islice

import pytest

from experiments.benchmarks.slots import workloads
from inferenceflow.stack.options import CPU_MODEL
from tests.stacks import CommandLine


def test_runs_do_the_same_work_with_no_prompt_in_common():
    first, second = islice(workloads(200, seed=1), 2)

    def lengths(bodies):
        return [(len(body["prompt"].split()), body["max_tokens"]) for body in bodies]

    assert lengths(first) == lengths(second)
    assert len({body["prompt"] for body in first + second}) == 400


@pytest.mark.slow
def test_a_rehearsal_pairs_adaptive_slots_with_the_best_of_the_sweep(tmp_path):
    design = ("--cache", "roomy", "--sweep", 2, 5, "--pairs", 1, "--requests", 8)
    rehearsal = ("--simulated-speed", 3000, "--model", CPU_MODEL)

    with closing(CommandLine(tmp_path / "home", cwd=tmp_path)) as cli:
        command = cli("benchmark", "slots", *design, *rehearsal, "--json")

    assert command.code == 0, command.stderr
    (result,) = json.loads(command.stdout)["caches"]
    (pair,) = result["pairs"]
    best = min(result["sweep"], key=lambda run: run["seconds"])["fixed_slots"]
    assert [set(run["slots_seen"]) for run in result["sweep"]] == [{2}, {5}]
    assert (set(pair["fixed"]["slots_seen"]), set(pair["adaptive"]["slots_seen"])) == ({best}, {32})
    assert result["median_ratio"] == pytest.approx(
        pair["fixed"]["seconds"] / pair["adaptive"]["seconds"]
    )
    assert result["engine"] == "simulated"
