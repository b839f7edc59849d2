"""docker/, as far as it can be checked without a Docker engine."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import tomllib
from types import SimpleNamespace

import pytest

from experiments.tiny_model import write_tiny_model
from inferenceflow.stack.conda import installed_programs
from inferenceflow.stack.ports import LOOPBACK
from inferenceflow.stack.redis import Redis
from tests.deployment.containers import PROGRAMS, ROOT, Containers, instruction
from tests.factories import CHAT_TEMPLATE
from tests.stacks import chat_line
from tests.system.running import Running
from tests.waiting import wait_until

CONTROL_PLANE = ("migrate", "web", "dispatcher", "control", "beat")
STAGING = (
    "--project-name=inferenceflow-staging",
    "--file=compose.yaml",
    "--file=compose.staging.yaml",
)
GPU = "--profile=gpu"
SPENDING = (
    "AUTOSCALE_ENABLED",
    "PROVISIONING_ENABLED",
    "REVIEWED_GPU_EXPERIMENT_ENABLED",
    "STRIPE_ENABLED",
    "PUBLIC_BETA_ENABLED",
    "GUARD_ENABLED",
)
OUTSIDE = (
    *("RUNPOD_API_KEY", "GUARD_RUNPOD_API_KEY", "VAST_API_KEY", "LAMBDA_API_KEY"),
    *("STRIPE_SECRET_KEY", "STRIPE_WEBHOOK_SECRET"),
    *("DATABASE_URL", "REDIS_URL", "WORKER_REDIS_URL", "HOST_REDIS_URL", "STORAGE_ROOT"),
)


@pytest.fixture
def compose(tmp_path):
    """`docker compose config`, once the example's secrets are filled in and `settings` added."""
    program = installed_programs("docker-compose", advice="the tests need it") / "docker-compose"
    folder = shutil.copytree(ROOT / "docker", tmp_path / "docker")
    example = (folder / "env.example").read_text()

    def services(*options, **settings):
        filled = re.sub(r"=$", lambda _: f"={secrets.token_hex(32)}", example, flags=re.M)
        (folder / ".env").write_text(filled + "".join(f"{k}={v}\n" for k, v in settings.items()))
        command = [program, *options, "config", "--format=json"]
        done = subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True)
        if done.returncode or done.stderr:
            raise ValueError(done.stderr)
        return json.loads(done.stdout)["services"]

    return services


def test_the_dockerfiles_pass_the_linter():
    # Its slow checks would ask a registry about the base images.
    command = [PROGRAMS / "tally", "lint", "--slow-checks=off", "--fail-level=warning"]
    command += ["--context=.", "docker/control.Dockerfile", "docker/worker.Dockerfile"]

    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


def test_the_images_agree_with_the_project(compose):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    postgres = compose()["postgres"]["image"].removeprefix("postgres:")
    vllm = instruction("worker", "FROM").removeprefix("vllm/vllm-openai:v")

    assert project["project"]["optional-dependencies"]["gpu"] == [f"vllm=={vllm}"]
    assert set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]) < copied
    assert f"postgresql-client-{postgres} " in (ROOT / "docker/control.Dockerfile").read_text()


def test_the_worker_comes_with_the_gpu_profile_and_gets_no_other_secret(compose):
    plain, with_gpu = compose(), compose(GPU, STRIPE_SECRET_KEY="sk_test_1")

    assert set(plain) == {"postgres", "redis", "flower", *CONTROL_PLANE}
    assert set(with_gpu["worker"]["environment"]) == {"WORKER_REDIS_URL", "HF_TOKEN", "LOG_FORMAT"}
    assert {port["host_ip"] for s in with_gpu.values() for port in s.get("ports", ())} == {LOOPBACK}


@pytest.mark.parametrize(
    "name", ["SECRET_KEY", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "FLOWER_PASSWORD"]
)
def test_a_missing_secret_is_named(compose, name):
    with pytest.raises(ValueError, match=f"{name}.*set it in docker/.env"):
        compose(**{name: ""})


def test_staging_spends_nothing_even_with_the_settings_of_production(compose):
    settings = dict.fromkeys(SPENDING, "true") | dict.fromkeys(OUTSIDE, "of-production")

    production, staging = compose(GPU, **settings), compose(*STAGING, GPU, **settings)

    assert "of-production" not in json.dumps(staging)
    assert staging["web"]["image"] != production["web"]["image"]
    for name in CONTROL_PLANE:
        assert settings.items() <= production[name]["environment"].items()
        assert {staging[name]["environment"][switch] for switch in SPENDING} == {"false"}


@pytest.fixture
def containers(compose, bucket, empty_database_url, tmp_path):
    with Redis(tmp_path, logs=tmp_path) as redis:
        own = {"DATABASE_URL": empty_database_url, "MODEL": "tiny"}
        own |= {"REDIS_URL": redis.url, "WORKER_REDIS_URL": redis.url, "HTTPS_ONLY": "false"}
        with contextlib.closing(Containers(compose(GPU, **own, **bucket.env), tmp_path)) as them:
            yield them


def test_the_services_run_a_batch_with_no_disk_in_common(containers, bucket, tmp_path):
    (tmp_path / "tiny").mkdir()
    write_tiny_model(tmp_path / "tiny", CHAT_TEMPLATE)
    containers.run("migrate")
    for name in ("web", "dispatcher", "control", "beat", "flower"):
        containers.start(name)
    containers.run("web", "register_model", str(tmp_path / "tiny"))
    containers.start("worker", "--engine=simulated")
    key = containers.run("web", "create_tenant", "acme", "--credit", "25").split()[-1]
    assert wait_until(lambda: all(map(containers.is_healthy, ("web", "flower"))), 300)
    url = f"http://{LOOPBACK}:{containers.ports['8000']}/v1"
    service = Running(SimpleNamespace(base_url=url, api_key=key))

    batch = service.wait(service.submit(chat_line(f"q{n}", model="tiny") for n in range(20)))

    assert (batch.status, batch.request_counts.completed) == ("completed", 20)
    service.assert_billed_for_its_answers(batch)
    assert len(bucket.files()) == 2
    assert [process.name for process in containers.processes if process.exit_code is not None] == []
