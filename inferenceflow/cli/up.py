"""`inferenceflow up`: runs a local stack until Ctrl-C, and prints how to reach it."""

import argparse
import os
import time
from urllib.parse import urlsplit

from inferenceflow.output.terminal import say
from inferenceflow.stack.home import FLOWER_USER
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.preparation import ADMIN_PASSWORD, ADMIN_USER
from inferenceflow.stack.stack import GENERATED_SECRETS, Stack


def up(arguments: argparse.Namespace) -> int:
    stack = Stack(options=StackOptions.from_arguments(arguments), say=say)
    try:
        with stack:
            print(_banner(stack), flush=True)
            _serve(stack)
    except KeyboardInterrupt:
        say(f"Stopped. The data stays in {stack.home.path}")
    return 0


def _serve(stack: Stack) -> None:
    try:
        while True:
            stack.check()
            time.sleep(0.5)
    except KeyboardInterrupt:
        say("Stopping")
        raise


def _banner(stack: Stack) -> str:
    home, url = stack.home, stack.addresses.url(stack.port)
    password = home.secret_path(ADMIN_PASSWORD)
    sections = {
        "Models": [_model(stack, model) for model in stack.assignment] or ["none"],
        "Pool": _pool(stack),
        "API": [f"{url}/v1", f"A key with trial credit is in {home.client_env}"],
        "Console": [f"{url}/", "Sign in with that key"],
        "Docs": [f"{url}/docs/"],
        "Admin": [f"{url}/admin/", f"Sign in as {ADMIN_USER}, with the password in {password}"],
        "Flower": _flower(stack),
        "Metrics": [f"{url}/metrics", f"Send the bearer token in {_where(stack, 'METRICS_TOKEN')}"],
        "Hosts": _hosts(stack),
        "Logs": [str(home.logs)],
    }
    lines = [
        f"  {'' if number else title:<9}{line}"
        for title, section in sections.items()
        for number, line in enumerate(section)
    ]
    if stack.addresses.is_shared:
        lines += ["", "Nothing is encrypted: let only a network that you trust reach these ports."]
    return "\n".join(["", "InferenceFlow is ready. Ctrl-C stops it.", "", *lines, ""])


def _model(stack: Stack, model: Model) -> str:
    workers = [
        worker.name + (f" on GPU {'+'.join(worker.options.gpus)}" if worker.options.gpus else "")
        for worker in stack.assignment[model]
    ]
    is_simulated = workers and stack.options.engine == "simulated"
    simulated = " (simulated: its answers are made up)" if is_simulated else ""
    return f"{model.name}: {', '.join(workers) or 'no worker on this machine'}{simulated}"


def _pool(stack: Stack) -> list[str]:
    if not stack.options.pool:
        return []
    return ["Each worker loads whichever model is due, one at a time"]


def _flower(stack: Stack) -> list[str]:
    if not stack.flower_port:
        return []
    sign_in = f"Sign in as {FLOWER_USER}, with the password in {_where(stack, 'FLOWER_PASSWORD')}"
    return [stack.env["FLOWER_URL"], sign_in]


def _hosts(stack: Stack) -> list[str]:
    if not stack.addresses.is_shared:
        return []
    server = urlsplit(stack.env.get("HOST_REDIS_URL", "")).netloc.rpartition("@")[2]
    where = [f"It will connect to Redis at {server}"] if server else []
    return ["`inferenceflow add_host` prints the command that joins a GPU host", *where]


def _where(stack: Stack, setting: str) -> str:
    path = stack.home.secret_path(GENERATED_SECRETS[setting])
    return f"${setting}" if os.environ.get(setting) else str(path)
