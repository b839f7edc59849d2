"""The wheel, in an environment that has only what it declares, away from the checkout."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import httpx
import pytest

from inferenceflow.stack.home import Home, read_env
from inferenceflow.stack.process import Process
from tests.stacks import SIMULATED
from tests.waiting import wait_until
from tests.workers.control_plane import ControlPlane, chat

ROOT = Path(__file__).parents[2]
UV = Path(sysconfig.get_path("scripts"), "uv")
PACKAGES = ("billing", "experiments", "inferenceflow", "providers", "scheduling", "workers")
BYTECODE = "__pycache__"  # Files come and go there while other tests run.


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from what .dockerignore lets through, so that the images can build it too."""
    source = tmp_path_factory.mktemp("source")
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(BYTECODE))
        else:
            shutil.copy(ROOT / name, source / name)
    call(UV, "build", "--wheel", "--python", sys.executable, cwd=source)
    return next(source.glob("dist/*.whl"))


def test_it_holds_every_file_of_every_package_and_the_cpu_locks(wheel):
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*"))
    ours = {str(p.relative_to(ROOT)) for p in paths if BYTECODE not in p.parts and p.is_file()}

    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())

    assert ours - names == set()
    locks = {Path(name).name for name in names if "/share/inferenceflow/" in name}
    assert locks == {"cpu-torch.txt", "worker-cpu.txt"}


def test_it_runs_a_batch_and_serves_its_pages(wheel, tmp_path):
    home, programs = Home(tmp_path / "home"), tmp_path / "venv/bin"
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "DJANGO_SETTINGS_MODULE")}
    away = {"cwd": tmp_path, "env": env | {"INFERENCEFLOW_HOME": str(home.path)}}
    call(UV, "venv", "--python", sys.executable, "venv", **away)
    locked = ("--constraints", ROOT / "requirements/control.txt")
    call(UV, "pip", "install", "--python", programs / "python", *locked, wheel, **away)
    shutil.copy(ROOT / "docs/examples/questions.jsonl", tmp_path)
    command = [programs / "inferenceflow", "up", "--port", "0", *SIMULATED]

    with Process("up", command, logs=tmp_path, stop_seconds=60, **away) as up:
        wait_until(lambda: home.client_env.exists() or up.exit_code is not None, 400)
        assert home.client_env.exists(), up.log.read_text()
        call(programs / "inferenceflow", "run", "questions.jsonl", "-o", "answers.jsonl", **away)
        front_page = admin_with_its_assets(home)

    answers = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [answer["response"]["status_code"] for answer in answers] == [200] * 6
    assert "Log out" in front_page
    assert "install_cpu_engine" in call(programs / "inferenceflow", "help", **away)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))


def test_a_worker_runs_with_only_what_its_image_installs(wheel, redis_url, tmp_path):
    programs = tmp_path / "venv/bin"
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    away = {"cwd": tmp_path, "env": env | {"INFERENCEFLOW_HOME": str(tmp_path / "home")}}
    dockerfile = (ROOT / "docker/worker.Dockerfile").read_text()
    group, lock = re.findall(r"--(?:group|constraints) /src/(\S+)", dockerfile)
    install = (UV, "pip", "install", "--python", programs / "python")
    call(UV, "venv", "--python", sys.executable, "venv", **away)
    call(*install, "--group", ROOT / group, "--constraints", ROOT / lock, **away)
    call(*install, "--no-deps", wheel, **away)
    # Some modules load only beside vLLM, which they import late.
    modules = [
        ".".join(p.relative_to(ROOT).with_suffix("").parts) for p in ROOT.glob("workers/**/*.py")
    ]

    call(programs / "python", "-c", f"import {', '.join(modules)}", **away)
    with contextlib.closing(ControlPlane(redis_url, tmp_path / "worker.log")) as plane:
        plane.start("--engine", "simulated", program=(programs / "inferenceflow", "worker"), **away)
        plane.assign()
        plane.await_state("ready")
        plane.lease(chat())
        assert [result.status_code for result in plane.await_results(1)] == [200]
    assert not list(tmp_path.glob("venv/lib/*/site-packages/django"))


def admin_with_its_assets(home):
    origin = read_env(home.client_env)["OPENAI_BASE_URL"].removesuffix("/v1")
    with contextlib.closing(
        httpx.Client(base_url=origin, follow_redirects=True, timeout=60)
    ) as web:
        form = web.get("/admin/")
        fields = {"username": "admin", "password": home.secret("admin-password")}
        fields |= {"csrfmiddlewaretoken": web.cookies["csrftoken"], "next": "/admin/"}
        page = web.post(form.url, data=fields).raise_for_status().text
        assets = set(re.findall(r'"(/static/[^"]+)"', form.text + page))
        assert assets
        assert [asset for asset in assets if web.get(asset).status_code != 200] == []
    return page
