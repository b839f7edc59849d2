import json
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from providers import guard as guard_command
from providers.guard.status import guard_blocker
from tests.providers.stand_ins.server import Reply
from tests.waiting import wait_until


class StillWatchingError(Exception):
    pass


@pytest.fixture
def pod(runpod, monkeypatch, tmp_path):
    """It has run for two hours, at 0.37 USD an hour and 0.011 for its disk."""
    monkeypatch.setenv("RUNPOD_API_URL", runpod.url)
    monkeypatch.setenv("GUARD_ENABLED", "true")
    monkeypatch.setenv("GUARD_RUNPOD_API_KEY", runpod.GUARD_KEY)
    monkeypatch.setenv("GUARD_STATE_DIR", str(tmp_path / "guard"))
    runpod.add_pod("twin")
    return runpod.add_pod("twin", createdAt=(datetime.now(UTC) - timedelta(hours=2)).isoformat())


@pytest.fixture
def guard(pod, monkeypatch):
    """Gives the exit code, or None if it is still watching after some rounds."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def guard(*arguments, rounds=3):
        left = iter(range(rounds - 1))

        def sleep(_):
            if next(left, None) is None:
                raise StillWatchingError

        monkeypatch.setattr("providers.guard.loop.sleep", sleep)
        try:
            return guard_command.main([pod["id"], *arguments])
        except StillWatchingError:
            return None

    return guard


def test_it_ends_that_pod_alone_when_compute_and_disk_reach_the_budget(guard, pod, runpod, capsys):
    assert guard("--budget-usd", "0.77") is None
    assert runpod.writes == []

    assert guard("--budget-usd", "0.76") == 0
    assert (runpod.deleted, len(runpod.pods)) == ([pod], 1)
    assert {call.key for call in runpod.calls} == {runpod.GUARD_KEY}
    said = capsys.readouterr()
    assert "is gone" in said.out
    assert "not a cap that RunPod enforces" in said.err


@pytest.mark.parametrize("variable", ["GUARD_ENABLED", "GUARD_RUNPOD_API_KEY"])
def test_it_needs_its_own_switch_and_key(guard, runpod, monkeypatch, capsys, variable):
    monkeypatch.delenv(variable)
    monkeypatch.setenv("RUNPOD_API_KEY", runpod.KEY)
    assert guard("--budget-usd", "0.01") == 1
    assert variable in capsys.readouterr().err
    assert runpod.calls == []


def test_a_restart_gives_no_more_money_and_follows_a_rising_price(guard, pod, runpod):
    assert guard("--budget-usd", "1") is None
    pod["cost"] = 0.6
    assert guard("--budget-usd", "100") == 0
    assert runpod.deleted == [pod]


@pytest.mark.parametrize(
    "faults",
    [
        [("DELETE", "/pods/*", Reply(204))],
        [("DELETE", "/pods/*", 500)],
        [("DELETE", "/pods/*", 404), ("GET", "/pods/*", 404)],
        [("GET", "/pods/*", 503)],
        [("GET", "/pods/*", Reply(404, "<html>"))],
        [("GET", "/pods/*", 401)],
    ],
)
def test_only_a_fresh_read_counts_as_success(guard, pod, runpod, capsys, faults):
    guard("--budget-usd", "1")
    for fault in faults:
        runpod.fail(*fault, times=1000)
    assert guard("--budget-usd", "0.01") is None
    said = capsys.readouterr()
    assert "gone" not in said.out
    assert "secret" not in said.err

    runpod.faults.clear()
    assert guard() == 0
    assert runpod.deleted == [pod]


def test_a_pod_that_its_key_cannot_see_is_never_called_gone(guard, runpod, monkeypatch, tmp_path):
    guard("--budget-usd", "1")
    monkeypatch.setenv("GUARD_RUNPOD_API_KEY", runpod.OTHER_ACCOUNTS_KEY)
    assert guard() == 1
    monkeypatch.setenv("GUARD_STATE_DIR", str(tmp_path / "new"))
    assert guard("--budget-usd", "1") == 1


def test_a_budget_alone_is_refused_for_a_pod_without_a_price(guard, pod, capsys):
    pod["cost"] = None
    assert guard("--budget-usd", "1") == 1
    assert "--minutes" in capsys.readouterr().err


def test_a_killed_guard_keeps_its_deadline_and_loads_no_django(pod, runpod, tmp_path):
    def start(*arguments):
        program = (
            "import sys; sys.modules.update(django=None, celery=None, psycopg=None);"
            "from providers.guard import main; sys.exit(main(sys.argv[1:]))"
        )
        command = [sys.executable, "-c", program, pod["id"], "--poll-seconds", "0.05", *arguments]
        return subprocess.Popen(command, env=os.environ)

    def deadline():
        return json.loads((tmp_path / "guard" / f"{pod['id']}.json").read_text())["deadline"]

    deadlines = []
    for _ in range(2):
        assert guard_blocker(pod["id"])
        runpod.calls.clear()
        with start("--minutes", "30") as process:
            try:
                assert wait_until(lambda: len(runpod.calls) >= 2, 60)
                assert guard_blocker(pod["id"]) is None
            finally:
                process.kill()
        deadlines.append(deadline())
    assert deadlines[0] == deadlines[1]

    assert start("--minutes", "0.001").wait() == 0
    assert runpod.deleted == [pod]
