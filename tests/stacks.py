"""Whole local stacks, and the command line, as a user runs them."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import openai
import psutil

from inferenceflow.cli.django_commands import PLACEHOLDERS
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import CPU_MODEL, StackOptions
from inferenceflow.stack.postgres import Postgres
from inferenceflow.stack.servers import SERVER_PASSWORDS
from inferenceflow.stack.stack import Stack
from tests.waiting import wait_until

SIMULATED = ("--engine", "simulated", "--model", CPU_MODEL)


def simulated_stack(home, **options):
    defaults = {"engine": "simulated", "model": CPU_MODEL, "durable": False}
    return prepared_stack(home, StackOptions(**defaults | options))


def prepared_stack(home, options):
    """Return a stack, not yet started. A new home gets a copy of a migrated database.

    The tests of `up` and `run` cover a start from nothing.
    """
    is_new = not (home.exists() and any(home.iterdir()))
    if is_new and options.model == CPU_MODEL and "DATABASE_URL" not in options.env:
        shutil.copytree(_template_home().name, home, dirs_exist_ok=True)
    return _ThrowawayStack(home, options)


class _ThrowawayStack(Stack):
    """Leaving its block kills most processes, since an orderly `stop` takes five seconds."""

    def __exit__(self, *_):
        # A killed PostgreSQL or vLLM would leave shared memory behind.
        vllm = [worker.name for worker in self.workers if self.options.engine == "vllm"]
        with contextlib.ExitStack() as outages:
            for name in self.processes.keys() - {"postgres", "redis", *vllm}:
                outages.enter_context(self.outage(name))
            self.stop()


@functools.cache
def _template_home():
    """Return a temporary home with only a migrated database, in which CPU_MODEL is registered."""
    folder = tempfile.TemporaryDirectory()
    home = Home(Path(folder.name))
    password = home.secret(SERVER_PASSWORDS["DATABASE_URL"])
    with Postgres(home.path / "postgres", logs=home.logs, password=password, durable=False) as db:
        env = os.environ | PLACEHOLDERS | {"DATABASE_URL": db.url}
        env["DJANGO_SETTINGS_MODULE"] = "inferenceflow.settings"
        for arguments in (["migrate", "--skip-checks"], ["register_model", CPU_MODEL]):
            subprocess.run([sys.executable, "-m", "inferenceflow", *arguments], env=env, check=True)
    shutil.rmtree(home.logs)
    return folder


def client_of(stack):
    return openai.OpenAI(base_url=stack.base_url, api_key=stack.api_key)


def chat_line(custom_id, **body):
    messages = [{"role": "user", "content": f"Tell me about {custom_id}."}]
    body = {"model": CPU_MODEL, "messages": messages, "max_tokens": 16} | body
    body = {name: value for name, value in body.items() if value is not None}
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(line) + "\n"


def survivors(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


class CommandLine:
    def __init__(self, home, *, cwd):
        self.home = home
        self.cwd = cwd
        self._started = []

    def __call__(self, *arguments, **env):
        command = self.start(*arguments, **env)
        command.wait()
        return command

    def start(self, *arguments, **env):
        env = {**os.environ, "INFERENCEFLOW_HOME": str(self.home), **env}
        env.pop("DJANGO_SETTINGS_MODULE", None)
        self._started.append(Command(arguments, env, self.cwd, f"command-{len(self._started)}"))
        return self._started[-1]

    def close(self):
        for command in self._started:
            if command.code is None:
                command.process.kill()
                command.process.wait()


class Command:
    """Remembers every process that it is seen to start, so that a test can look for survivors."""

    def __init__(self, arguments, env, cwd, name):
        self.family = set()
        self._out, self._err = cwd / f"{name}.out", cwd / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                [sys.executable, "-m", "inferenceflow", *map(str, arguments)],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def code(self):
        return self.process.poll()

    def wait(self):
        self._watch(lambda: False)
        return self.code

    def wait_for(self, text):
        self._watch(lambda: text in self.stdout + self.stderr)
        assert text in self.stdout + self.stderr

    def assert_its_servers_ended(self):
        """It was seen to start other processes, and none of them is left."""
        assert self.family
        assert not survivors(self.family)

    def _watch(self, done):
        def done_or_ended():
            if self.code is None:
                self.family.update(self.process.children(recursive=True))
            return self.code is not None or done()

        assert wait_until(done_or_ended, 400), self.stderr
