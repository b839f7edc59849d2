import psutil
import pytest

from inferenceflow.cli.django_commands import PLACEHOLDERS
from inferenceflow.stack import waiting
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.process import Process
from inferenceflow.stack.waiting import Waiter
from tests.stacks import survivors
from tests.waiting import wait_until


@pytest.fixture
def stuck(tmp_path):
    with Process(
        "stuck", ["sh", "-c", r"printf '10%%\r12%%'; exec sleep 600"], logs=tmp_path
    ) as process:
        assert wait_until(process.last_log_line, 60)
        yield process


def test_a_process_that_never_becomes_ready_is_reported_and_then_given_up(stuck, monkeypatch):
    monkeypatch.setattr(waiting, "REMIND_SECONDS", 0.01)
    said = []
    waiter = Waiter.from_settings({"STACK_START_SECONDS": "0.5"}, said.append)

    with pytest.raises(StackError, match=r"a model after 0.5 s \(stuck.log: 12%\).*STACK_START_S"):
        waiter.wait("a model", lambda: False, stuck, slow=True)

    assert said[0].startswith("Still waiting for a model")


def test_a_stack_that_gives_up_leaves_nothing_running(start_stack):
    before = set(psutil.Process().children(recursive=True))

    with pytest.raises(StackError, match="Gave up waiting for the database"):
        start_stack(env=PLACEHOLDERS | {"STACK_START_SECONDS": "0.001"})

    assert not survivors(set(psutil.Process().children(recursive=True)) - before)


@pytest.mark.parametrize("seconds", ["0", "soon", "nan"])
def test_a_limit_that_is_no_time_is_refused(seconds):
    with pytest.raises(StackError, match="STACK_START_SECONDS"):
        Waiter.from_settings({"STACK_START_SECONDS": seconds}, print)


def test_a_long_log_is_set_aside_while_its_part_runs(stuck, monkeypatch):
    monkeypatch.setattr("inferenceflow.stack.process._ROTATE_LOG_BYTES", 3)

    stuck.rotate_log()

    assert (stuck.log.read_text(), stuck.log.with_suffix(".log.1").read_text()[-3:]) == ("", "12%")
