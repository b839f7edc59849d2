"""`inferenceflow up`."""

import argparse
import time

from inferenceflow.stack.options import StackOptions
from inferenceflow.stack.preparation import ADMIN_PASSWORD, ADMIN_USER
from inferenceflow.stack.stack import Stack
from inferenceflow.terminal import say


def up(arguments: argparse.Namespace) -> int:
    stack = Stack(options=StackOptions.from_arguments(arguments), say=say)
    try:
        with stack:
            print(_directions(stack), flush=True)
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


def _directions(stack: Stack) -> str:
    home = stack.home
    simulated = " (simulated: its answers are made up)" * (stack.options.engine == "simulated")
    model = f"{stack.model.name}{simulated}" if stack.model else "none"
    return f"""
InferenceFlow is ready. Ctrl-C stops it.

  Model  {model}
  API    {stack.base_url}
         A key with trial credit is in {home.client_env}
  Admin  {stack.url}/admin/
         Sign in as {ADMIN_USER}, with the password in {home.secret_path(ADMIN_PASSWORD)}
  Logs   {home.logs}
"""
