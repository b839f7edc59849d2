"""One `up` with two models, as other machines see it: they are played by a second loopback address.

The model `near` has a worker in the stack, and `far` only what joins it.
"""

import contextlib
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
import redis

from experiments.tiny_model import write_tiny_model
from inferenceflow.stack.home import Home, read_env
from inferenceflow.stack.process import Process
from tests.factories import CHAT_TEMPLATE
from tests.stacks import CommandLine, chat_line
from tests.waiting import wait_until

ADDRESS = "127.0.0.2"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name in ("near", "far"):
        (folder / name).mkdir()
        write_tiny_model(folder / name, CHAT_TEMPLATE)
    with contextlib.closing(CommandLine(folder / "home", cwd=folder)) as cli:
        models = ["--model", "near", "--slots", 3, "--model", "far", "--workers", 0]
        options = ["--port", 0, "--flower-port", 0, "--listen", ADDRESS, "--engine", "simulated"]
        up = cli.start("up", *options, *models, LOG_FORMAT="json")
        up.wait_for("is ready")
        urls = dict(re.findall(r"^  (\w+) +(http\S+)", up.stdout, re.M))
        yield SimpleNamespace(cli=cli, home=Home(cli.home), up=up, urls=urls)
        up.process.terminate()
        assert up.wait() == 0


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


def secret_for(site, title):
    """Found as the operator finds it, from what `up` prints."""
    return (
        Path(re.search(rf"^  {title} .*\n.* in (\S+)", site.up.stdout, re.M)[1]).read_text().strip()
    )


def answer_one(site, http, model):
    key = read_env(site.home.client_env)["OPENAI_API_KEY"]
    client = openai.OpenAI(base_url=site.urls["API"], api_key=key, http_client=http)
    file = client.files.create(file=chat_line("one", model=model).encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    assert wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed, 120)
    return batch.id


def test_only_the_web_flower_and_redis_listen_for_others(site):
    children = site.up.process.children(recursive=True)
    sockets = [each for p in psutil.process_iter() if p in children for each in listening(p)]
    redis_port = urlsplit(read_env(site.home.stack_env)["REDIS_URL"]).port

    shared = {tuple(each) for each in sockets if each.ip != "127.0.0.1"}

    ports = {urlsplit(url).port for url in site.urls.values()} | {redis_port}
    assert shared == {(ADDRESS, port) for port in ports}
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(ADDRESS, redis_port).ping()


def listening(process):
    with contextlib.suppress(psutil.Error):
        return [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
    return []


def test_the_admin_takes_a_sign_in_from_its_own_pages_only(site, http):
    url = f"{site.urls['Admin']}login/"
    form = {"username": "admin", "password": secret_for(site, "Admin"), "next": "/admin/"}
    form["csrfmiddlewaretoken"] = http.get(url).cookies["csrftoken"]

    assert http.get(url, headers={"Host": "elsewhere.test"}).status_code == 400
    assert http.post(url, data=form, headers={"Origin": "http://elsewhere.test"}).status_code == 403
    assert http.post(url, data=form, headers={"Origin": url.split("/admin")[0]}).status_code == 302


def test_the_printed_command_joins_a_host(site, http, tmp_path):
    [command] = site.cli("add_host", "--model", "far", "--engine", "simulated").stdout.splitlines()
    assert urlsplit(read_env(site.home.stack_env)["REDIS_URL"]).password not in command
    bare = {"PATH": str(Path(sys.executable).parent), "HOME": str(tmp_path)}
    bare["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    with Process(
        "host", ["/bin/sh", "-c", command], logs=tmp_path, env=bare, stop_seconds=0
    ) as host:
        batch = answer_one(site, http, "far")

        assert f"@{ADDRESS}:" in command
        assert f"job={batch} lease=" in host.log.read_text()
        http.auth = ("admin", secret_for(site, "Flower"))
        page = f"{site.urls['Flower']}/worker/gpu@gpu-1"
        assert http.get(page).headers["Location"] == "/tasks?worker=gpu%40gpu-1"


def test_a_lease_is_followed_through_the_logs_and_into_flower(site, http):
    batch = answer_one(site, http, "near")

    def lines_of(name):
        lines = (site.home.logs / f"{name}.log").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry.get("job") == batch]

    [taken] = lines_of("local-1")
    leases = [(line["lease"], line["worker"]) for line in lines_of("dispatcher") if "lease" in line]
    assert leases == [(taken["lease"], taken["worker"])]
    http.auth, flower = ("admin", secret_for(site, "Flower")), site.urls["Flower"]
    assert wait_until(lambda: batch in http.get(f"{flower}/task/lease-{taken['lease']}").text, 60)
    assert wait_until(lambda: "orders:local-1:near" in http.get(f"{flower}/broker").text, 60)


def test_flower_shows_the_queue_of_a_host_that_it_cannot_ask(site, http):
    with redis.Redis.from_url(read_env(site.home.stack_env)["REDIS_URL"]) as server:
        server.lpush("inferenceflow:orders:gpu-9:far\x06\x169", "a lease")

    page = http.get(f"{site.urls['Flower']}/broker", auth=("admin", secret_for(site, "Flower")))

    assert re.search(r"inferenceflow:orders:gpu-9:far<.*?>\s*(\d+)\s*<", page.text, re.S)[1] == "1"


def test_flower_needs_its_password_and_changes_nothing(site, http):
    flower = site.urls["Flower"]
    for path in ("/", "/tasks", "/broker", "/worker/gpu@local-1", "/worker/x", "/api/workers"):
        assert http.get(flower + path, auth=("admin", "wrong")).status_code == 401
    assert http.get(f"{flower}/metrics").status_code == 404

    http.auth = ("admin", secret_for(site, "Flower"))
    assert wait_until(lambda: "gpu@local-1" in http.get(f"{flower}/api/workers").json(), 60)
    for path in ("worker/shutdown/gpu@local-1", "task/send-task/scheduling.sweep"):
        assert http.post(f"{flower}/api/{path}").status_code == 403


def test_prometheus_gets_each_models_own_figures(site, http):
    token = {"Authorization": f"Bearer {secret_for(site, 'Metrics')}"}

    text = http.get(site.urls["Metrics"], headers=token).text

    assert 'inferenceflow_ready_workers{model="near"} 1.0' in text
    assert 'inferenceflow_worker_slots{model="near",worker="local-1"} 3.0' in text
    assert 'inferenceflow_backlog_jobs{model="far"}' in text
