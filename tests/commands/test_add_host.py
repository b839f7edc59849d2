import shlex

import pytest
import redis
from django.core.management import CommandError, call_command, load_command_class

from scheduling.models import Host
from tests.factories import make_model
from tests.scheduling.conftest import customer, harness, model

__all__ = ["customer", "harness", "model"]


def test_the_command_holds_no_secret_of_ours(harness, settings, capsys):
    settings.HOST_REDIS_URL = "rediss://admin:ours@redis.invalid:6380/0?password=ours"

    call_command("add_host")

    variable, *command = shlex.split(capsys.readouterr().out)
    url = variable.removeprefix("WORKER_REDIS_URL=")
    password = redis.connection.parse_url(url)["password"]
    assert command == ["inferenceflow", "worker", "--name", "gpu-1", "--model", "tiny"]
    assert url.startswith("rediss://inferenceflow-host-gpu-1")
    assert url.endswith(f":{password}@redis.invalid:6380/0")
    assert password not in str(Host.objects.values().get())
    call_command("add_host")
    call_command("revoke_host", "gpu-1")
    assert [host.name for host in Host.objects.all()] == ["gpu-2"]


def test_gpus_and_engine_arguments_survive_the_shell(harness, capsys, monkeypatch):
    monkeypatch.setattr("django.db.connections.close_all", lambda: None)
    words = ["big", "--gpus", "2,3", "--engine-args", "--enforce-eager", "--", "--x", '{"a": 1}']

    load_command_class("inferenceflow", "add_host").run_from_argv(["", "add_host", *words])

    _, gpus, *command = shlex.split(capsys.readouterr().out)
    assert gpus == "CUDA_VISIBLE_DEVICES=2,3"
    assert command[-5:] == ["--", "--enforce-eager", "--x", '{"a": 1}', "--tensor-parallel-size=2"]


def test_what_would_keep_the_host_from_working_is_said(harness, customer, capsys):
    call_command("add_host", "big")
    assert "--listen" in capsys.readouterr().err
    harness.start_worker("big")
    job = harness.submit(customer, 1)

    call_command("add_host", "big")

    warnings = capsys.readouterr().err
    assert all(text in warnings for text in ("no longer works", job.public_id, "is a folder"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["two words", "--model=tiny"], "cannot name a worker"),
        (["local-1", "--model=tiny"], "own workers"),
        (["trusted", "--model=tiny"], "own workers"),
        (["--model=huge"], "not served here"),
        ([], r"--model \(served: other, tiny\)"),
    ],
)
def test_a_host_that_cannot_be_added_is_refused(harness, words, cause):
    make_model("other")
    harness.start_worker("trusted")

    with pytest.raises(CommandError, match=cause):
        call_command("add_host", *words)

    assert not Host.objects.exists()
