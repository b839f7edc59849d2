"""The command as an operator runs it, on one whole stack with the simulated engine."""

import contextlib
import json
import signal

import pytest

from tests.stacks import CommandLine, simulated_stack
from tests.system.running import Running
from tests.waiting import wait_until

SETTINGS = "SELECT fixed_slots, adaptive_slots, trace_requests FROM scheduling_servedmodel"
UNTOUCHED = [(None, None, False)]
LONG = ("--output-tokens", 120)  # A tenth of a second or more: time to overlap, and for a signal.


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with simulated_stack(tmp_path_factory.mktemp("home"), simulated_speed=6000) as stack:
        yield Running(stack)


@pytest.fixture
def cli(running, tmp_path):
    with contextlib.closing(CommandLine(running.stack.home.path, cwd=tmp_path)) as command_line:
        yield command_line


def test_the_three_policies_do_the_same_work_and_only_sequential_never_overlaps(running, cli):
    policies = {"sequential": (), "fixed": ("--slots", 4), "adaptive": ()}
    for policy, more in policies.items():
        run = cli("experiment", "run", policy, "--policy", policy, "--requests", 20, *LONG, *more)
        assert run.code == 0, run.stderr
        assert "simulated engine" in run.stdout
    assert running.query(SETTINGS) == UNTOUCHED

    sequential, fixed, adaptive = runs = json.loads(
        cli("experiment", "compare", *policies, "--json").stdout
    )
    assert len({(r["input_tokens"], r["output_tokens"], r["billed_micro_usd"]) for r in runs}) == 1
    assert (sequential["most_in_engine"], sequential["overlap_share"]) == (1, 0)
    assert 1 < fixed["most_in_engine"] <= 4 < adaptive["most_in_engine"]
    assert (cli.cwd / "comparison.html").is_file()


def test_a_run_that_is_stopped_then_killed_resumes_pays_once_and_restores(running, cli):
    arguments = ("experiment", "run", "cut", "--policy", "fixed", "--slots", 2, "--requests", 80)
    arguments += (*LONG, "--json")

    def answered():
        jobs = "SELECT answered_requests FROM scheduling_job WHERE metadata->>'experiment' = 'cut'"
        return sum(count for (count,) in running.query(jobs))

    def interrupt(signum):
        before, command = answered(), cli.start(*arguments)
        assert wait_until(lambda: answered() > before, 90), command.stderr
        assert running.query(SETTINGS) == [(2, False, True)]
        command.process.send_signal(signum)
        return command.wait()

    assert interrupt(signal.SIGTERM) == 130
    assert running.query(SETTINGS) == UNTOUCHED

    assert interrupt(signal.SIGKILL) == -signal.SIGKILL
    assert wait_until(lambda: running.query(SETTINGS) == UNTOUCHED, 90)  # By beat.

    resumed = cli(*arguments)
    assert resumed.code == 0, resumed.stderr
    figures = json.loads(resumed.stdout)
    assert sum(window["requests"] for window in figures["windows"]) == answered() == 80
    assert {1, 2} <= {window["sitting"] for window in figures["windows"]}
    assert "interrupted" in figures["caveats"][0]
    assert cli("experiment", "audit", "cut").code == 0
    assert running.query(SETTINGS) == UNTOUCHED
    running.assert_reconciled()
