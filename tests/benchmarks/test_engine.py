import json
import sys
from collections import Counter
from os.path import commonprefix

import msgspec
import pytest

from billing.errors import DomainError
from experiments.benchmarks import plot
from experiments.benchmarks.baseline import LLM_CLASS, RUN_BATCH, TimedRun
from experiments.benchmarks.cpu import cpu_seconds
from experiments.benchmarks.engine import OURS, Comparison
from experiments.benchmarks.workloads import WORKLOADS
from inferenceflow.stack.process import Process
from tests.waiting import wait_until
from tests.workers.control_plane import MODEL


def compare(theirs, ours, llm=(), our_output=50):
    runs = {
        RUN_BATCH: [TimedRun(seconds, 100, 50, 0) for seconds in theirs],
        OURS: [TimedRun(seconds, 100, our_output, 0, {"worker": seconds / 10}) for seconds in ours],
    }
    if llm:
        runs[LLM_CLASS] = [TimedRun(seconds, 100, 50, 0) for seconds in llm]
    return Comparison.of(runs, 5, "tiny", "a CPU")


def bodies(name, documents, model=MODEL):
    return [json.loads(line)["body"] for line in WORKLOADS[name].lines(model, documents, seed=0)]


def test_a_machine_that_slows_down_favours_neither_side():
    found = compare(theirs=[100, 121, 146.41], ours=[55, 66.55])

    assert found.spread.ratios == pytest.approx([2, 2])
    assert found.baseline_against_itself.median == pytest.approx(1 / 1.21)


def test_the_llm_class_and_cpu_time_are_given_beside_run_batch():
    found = compare(theirs=[60] * 4, ours=[20, 30, 100], llm=[10, 30, 200])

    assert found.against_llm.ratios == [0.5, 1, 2]
    assert found.cpu_ms_per_request[OURS] == {"worker": 600}
    assert "1.00 (0.50 to 2.00) times that of the LLM class" in found.describe("classify")[0]


def test_runs_that_did_unlike_work_are_not_compared():
    with pytest.raises(DomainError, match="differ in their input and output tokens"):
        compare([60, 60], [30], our_output=49)


@pytest.mark.parametrize(("name", "sharing"), [("independent", 0), ("shared_prefix", 4 * 30)])
def test_only_questions_about_one_document_share_a_prefix(name, sharing):
    prompts = sorted(WORKLOADS[name].prompts(30, seed=1))

    shared = [commonprefix(prompts[n : n + 2]) for n in range(len(prompts) - 1)]  # noqa: RUF071
    assert sum(len(text.split()) > 8 for text in shared) == sharing
    assert sorted(WORKLOADS[name].prompts(30, seed=1)) == prompts


@pytest.mark.parametrize("name", WORKLOADS)
def test_only_repeats_has_lines_that_could_run_once(name):
    copies = Counter(json.dumps(body) for body in bodies(name, 200))

    assert set(copies.values()) == {2 if name == "repeats" else 1}


def test_classify_shares_an_instruction_of_300_words_and_has_40_of_its_own():
    lines = bodies("classify", 50)
    prompts = [body["messages"][0]["content"].split() for body in lines]

    assert len(commonprefix(prompts)) == 300  # noqa: RUF071
    assert {len(prompt) for prompt in prompts} == {340}
    assert {body["max_tokens"] for body in lines} == {3}


def test_a_line_leaves_thinking_to_neither_sides_default():
    (switched,) = bodies("independent", 1, msgspec.structs.replace(MODEL, thinks_unasked=True))
    (plain,) = bodies("independent", 1)

    assert switched.pop("chat_template_kwargs") == {"enable_thinking": False, "thinking": False}
    assert switched == plain


def test_a_child_process_is_counted_as_the_engine(tmp_path):
    spin = "import time\nwhile time.process_time() < 0.5: pass"
    script = (
        "import pathlib, subprocess, sys, time\n"
        "while not pathlib.Path('go').exists(): time.sleep(0.02)\n"
        f"subprocess.run([sys.executable, '-c', {spin!r}])\n"
        "pathlib.Path('done').touch(); time.sleep(60)"
    )
    with (
        Process("front", [sys.executable, "-c", script], logs=tmp_path, cwd=tmp_path) as front,
        cpu_seconds([], front_end=front) as used,
    ):
        (tmp_path / "go").touch()
        assert wait_until((tmp_path / "done").exists, 60)

    assert used["engine"] >= 0.45 > used["front"]


def test_sizes_that_do_not_match_the_workloads_are_refused(cli):
    command = cli("benchmark", "engine", "--workload", "embed", "--requests", 10, 20)

    assert (command.code, "one for each --workload" in command.stderr) == (1, True)


def test_the_plot_is_drawn(tmp_path):
    found = {"independent": compare([60, 62], [61]), "embed": compare([9, 8], [7], llm=[6])}

    plot.draw(found, tmp_path / "runs.png")

    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")
