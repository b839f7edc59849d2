"""The command lines and environments of the stack's own programs."""

import contextlib
import http.client
import re
import sys
from collections.abc import Mapping

from inferenceflow.home import Home
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpus import share_out, visible_gpus
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.part import Part
from inferenceflow.stack.ports import LOOPBACK

DRAIN_SECONDS = 10
# -P: a folder named `workers` or `billing` where the user stands must not hide ours.
PYTHON = (sys.executable, "-P", "-m")
_CELERY = (*PYTHON, "celery", "--app=inferenceflow.celery", "--skip-checks")
_NOT_FOR_WORKERS = re.compile(
    r"SECRET|PASSWORD|_KEY$|^(PG|DATABASE_|DJANGO_|CELERY_|REDIS_URL$|STRIPE_|RUNPOD_|VAST_|LAMBDA_|GUARD_)"
)


class Web(Part):
    def __init__(self, home: Home, env: Mapping[str, str], port: int) -> None:
        # With threads, gunicorn's timeout watches the process and never cuts a long transfer.
        command = [*PYTHON, "gunicorn", "inferenceflow.wsgi", f"--bind={LOOPBACK}:{port}"]
        command += ["--worker-class=gthread", "--workers=2", "--threads=8", "--timeout=120"]
        command += ["--keep-alive=30", "--graceful-timeout=1", "--preload", "--no-control-socket"]
        super().__init__("web", command, logs=home.logs, env=env, cwd=home.path)
        self.port = port

    def is_ready(self) -> bool:
        try:
            with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, 5)) as web:
                web.request("GET", "/v1/models")
                web.getresponse().read()
        except (OSError, http.client.HTTPException):
            return False
        return True


class SelfExplaining(Part):
    """A program of ours that, if starting again cannot help, says why in its last line."""

    final_code = 78  # EX_CONFIG

    def failure(self) -> StackError:
        if self.exit_code == self.final_code:
            return StackError(self.last_words())
        return super().failure()


def control_plane(home: Home, env: Mapping[str, str], port: int) -> list[Part]:
    control = ["worker", "--hostname=control@%h", "--without-gossip", "--without-mingle"]
    commands = {
        "dispatcher": [*PYTHON, "inferenceflow", "dispatch"],
        "control": [*_CELERY, *control, "--pool=prefork"],
        "beat": [*_CELERY, "beat", "--schedule=beat-schedule"],
    }
    others = [
        Part(name, command, logs=home.logs, env=env, cwd=home.path)
        for name, command in commands.items()
    ]
    return [*others, Web(home, env, port)]


def gpu_workers(
    home: Home, env: Mapping[str, str], options: StackOptions, model: Model
) -> list[Part]:
    allowed = {name: value for name, value in env.items() if not _NOT_FOR_WORKERS.search(name)}
    allowed["WORKER_REDIS_URL"] = env.get("WORKER_REDIS_URL") or env["REDIS_URL"]
    gpus = visible_gpus() if options.engine == "vllm" and options.workers > 1 else []
    return [
        SelfExplaining(
            f"local-{number}",
            _worker_command(f"local-{number}", options, model),
            logs=home.logs,
            env=allowed | ({"CUDA_VISIBLE_DEVICES": ",".join(share)} if share else {}),
            stop_seconds=DRAIN_SECONDS + 10,
        )
        for number, share in enumerate(share_out(gpus, options.workers), start=1)
    ]


def _worker_command(name: str, options: StackOptions, model: Model) -> list[str]:
    flags = {
        "--model": model.name,
        "--name": name,
        "--engine": options.engine,
        "--simulated-speed": options.simulated_speed,
        "--slots": options.slots,
        "--drain-seconds": DRAIN_SECONDS,
    }
    command = [*PYTHON, "workers", "--remote-control"]
    for flag, value in flags.items():
        command += [] if value is None else [flag, str(value)]
    command += options.worker_args
    return [*command, "--", *options.engine_args] if options.engine_args else command
