"""Runs what containers would run, without a container engine."""

import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.process import Process

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sysconfig.get_path("scripts"))


def instruction(image, name):
    return re.findall(rf"^{name} (.*)", (ROOT / f"docker/{image}.Dockerfile").read_text(), re.M)[-1]


class Containers:
    """Runs services' commands with their settings, each in a folder of its own, on loopback."""

    def __init__(self, services, folder):
        self.services, self.folder, self.processes = services, folder, []
        self.ports = {"8000": str(free_port()), "5555": str(free_port())}

    def run(self, name, *command):
        """`command`, or else the service's own, to its end."""
        done = self._call(name, self._entry(name, command or self.services[name]["command"]))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, name, *more):
        command = self._entry(name, [*self.services[name]["command"], *more])
        self.processes.append(Process(name, command, logs=self.folder, **self._inside(name)))
        self.processes[-1].start()

    def check(self):
        if dead := [process for process in self.processes if process.exit_code is not None]:
            raise dead[0].failure()

    def is_healthy(self, name):
        self.check()
        _, program, *arguments = self.services[name]["healthcheck"]["test"]
        return not self._call(name, [PROGRAMS / program, *map(self.local, arguments)]).returncode

    def close(self):
        for process in self.processes:
            process.kill()

    def _entry(self, name, command):
        image = self.services[name]["image"].rpartition("-")[2]
        [program] = json.loads(instruction(image, "ENTRYPOINT"))
        return [PROGRAMS / program, *map(self.local, command)]

    def local(self, word):
        word = word.replace("0.0.0.0", LOOPBACK)
        return re.sub(r"\b(8000|5555)\b", lambda port: self.ports[port[0]], word)

    def _call(self, name, command):
        return subprocess.run(command, capture_output=True, text=True, **self._inside(name))

    def _inside(self, name):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        env = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        env |= {key: value for key, value in self.services[name]["environment"].items() if value}
        return {"cwd": home, "env": env | {"HOME": str(home), "TMPDIR": str(home)}}
