import signal
import socket

import openai
import psutil
import pytest

from inferenceflow.stack import conda
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpus import divide_gpus
from inferenceflow.stack.home import Home, read_env
from inferenceflow.stack.ports import free_port
from tests.stacks import SIMULATED, chat_line, client_of, survivors
from tests.waiting import wait_until


def run_one_line(client):
    file = client.files.create(file=chat_line("one").encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    assert wait_until(lambda: client.batches.retrieve(batch.id).status == "completed", 60)
    return client.batches.retrieve(batch.id)


def test_up_keeps_its_data_and_key_through_a_sigkill_and_stops_clean(cli):
    home, port = Home(cli.home), free_port()
    first = cli.start("up", "--no-flower", "--port", port, *SIMULATED)
    first.wait_for("is ready")
    address = read_env(home.client_env)
    client = openai.OpenAI(base_url=address["OPENAI_BASE_URL"], api_key=address["OPENAI_API_KEY"])
    batch = run_one_line(client)
    wallet = client.get("/wallet", cast_to=object)
    rival = cli("up", "--port", free_port(), *SIMULATED)
    assert (rival.code, "is running" in rival.stderr) == (1, True)
    assert {path.stat().st_mode & 0o777 for path in (home.stack_env, home.client_env)} == {0o600}

    first.process.kill()
    second = cli.start("up", "--no-flower", "--port", port, *SIMULATED)
    second.wait_for("is ready")

    first.assert_its_servers_ended()
    assert read_env(home.client_env) == address
    assert client.get("/wallet", cast_to=object) == wallet
    assert b'"one"' in client.files.content(batch.output_file_id).content

    second.process.send_signal(signal.SIGTERM)
    assert second.wait() == 0
    second.assert_its_servers_ended()
    assert not home.client_env.exists()
    # With the stack stopped, a management command runs the database for itself.
    reconcile = cli("reconcile")
    assert reconcile.code == 0, reconcile.stderr
    reconcile.assert_its_servers_ended()


def test_every_part_is_started_again_and_a_worker_gets_no_secret(start_stack):
    stack = start_stack(env={"STRIPE_SECRET_KEY": "sk_test_marker"})
    worker_env = " ".join(psutil.Process(stack.processes["local-1"].pid).environ().values())
    for setting in ("DATABASE_URL", "SECRET_KEY", "STRIPE_SECRET_KEY", "METRICS_TOKEN"):
        assert stack.env[setting] not in worker_env
    before = {name: process.pid for name, process in stack.processes.items()}
    assert set(before) == {"postgres", "redis", "web", "dispatcher", "control", "beat", "local-1"}

    for process in stack.processes.values():
        process.send(signal.SIGKILL)

    def all_are_back():
        return all(p.pid != before[name] and p.is_ready() for name, p in stack.processes.items())

    assert wait_until(all_are_back, 60)
    assert run_one_line(client_of(stack)).request_counts.completed == 1


def assert_ends_with_one_sentence(command, *words):
    assert command.code == 1
    assert "Traceback" not in command.stderr
    assert all(word in command.stderr.splitlines()[-1] for word in words), command.stderr
    assert not survivors(command.family)


def test_a_busy_port_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_ends_with_one_sentence(cli("up", "--port", port, *SIMULATED), str(port), "--port")


def test_a_port_for_a_redis_that_it_does_not_start_is_refused(cli):
    ports = ("--port", 0, "--redis-port", free_port())

    up = cli("up", *ports, *SIMULATED, REDIS_URL=f"redis://127.0.0.1:{free_port()}/0")

    assert_ends_with_one_sentence(up, "--redis-port", "REDIS_URL")


def test_a_weak_key_is_not_used_to_serve_other_machines(cli):
    up = cli("up", "--port", 0, "--listen", "127.0.0.2", "--workers", 0, SECRET_KEY="hunter2")

    assert_ends_with_one_sentence(up, "SECRET_KEY")


def test_a_model_that_cannot_be_loaded_is_named(cli, tmp_path):
    (tmp_path / "hollow").mkdir()

    up = cli("up", "--port", 0, "--engine", "simulated", "--model", tmp_path / "hollow")

    assert_ends_with_one_sentence(up, "hollow")


def test_a_worker_that_cannot_start_gives_its_own_reason(cli):
    up = cli("up", "--port", 0, *SIMULATED, "--", "--dtype", "float32")

    assert_ends_with_one_sentence(up, "takes no vLLM arguments")


def test_a_missing_program_is_named_and_what_had_started_stops(start_stack, tmp_path, monkeypatch):
    async def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("inferenceflow.stack.redis._major", lambda _: 0)
    monkeypatch.setattr("inferenceflow.stack.redis.PACKAGE", "redis-server 99.*")
    monkeypatch.setattr(conda, "_install", offline)
    before = set(psutil.Process().children(recursive=True))

    with pytest.raises(StackError, match=r"redis-server.*or set REDIS_URL"):
        start_stack()

    assert not survivors(set(psutil.Process().children(recursive=True)) - before)


@pytest.mark.parametrize(
    ("gpus", "workers", "shares"),
    [("0123", 2, ["01", "23"]), ("012", 2, ["0", "1"]), ("01", 3, ["0", "1", "0"])],
)
def test_gpus_are_shared_out(gpus, workers, shares):
    assert divide_gpus(gpus, workers) == shares
