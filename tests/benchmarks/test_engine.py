from os.path import commonprefix

import pytest

from billing.errors import DomainError
from experiments.benchmarks import plot
from experiments.benchmarks.baseline import Run
from experiments.benchmarks.engine import WORKLOADS, Comparison


def compare(theirs, ours, our_output=50):
    baseline = [Run(seconds, 100, 50, 0) for seconds in theirs]
    return Comparison.of(baseline, [Run(s, 100, our_output, 0) for s in ours], 5, "a CPU")


def test_a_machine_that_slows_down_favours_neither_side():
    found = compare(theirs=[100, 121, 146.41], ours=[55, 66.55])

    assert found.spread.ratios == pytest.approx([2, 2])
    assert found.baseline_against_itself.median == pytest.approx(1 / 1.21)


def test_runs_that_did_unlike_work_are_not_compared():
    with pytest.raises(DomainError, match="differ in their input and output tokens"):
        compare([60, 60], [30], our_output=49)


@pytest.mark.parametrize(("name", "sharing"), [("independent", 0), ("shared_prefix", 4 * 30)])
def test_only_questions_about_one_document_share_a_prefix(name, sharing):
    prompts = sorted(WORKLOADS[name].prompts(30, seed=1))

    shared = [commonprefix(prompts[n : n + 2]) for n in range(len(prompts) - 1)]  # noqa: RUF071
    assert sum(len(text.split()) > 8 for text in shared) == sharing
    assert sorted(WORKLOADS[name].prompts(30, seed=1)) == prompts


def test_the_plot_is_drawn(tmp_path):
    plot.draw({"independent": compare([60, 62], [61])}, tmp_path / "runs.png")

    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")
