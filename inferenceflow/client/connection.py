"""Connects to the configured service, else the home's running stack, else a temporary stack."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import openai

from inferenceflow.client.errors import ClientError
from inferenceflow.output.terminal import say
from inferenceflow.stack.errors import AlreadyRunningError
from inferenceflow.stack.home import Home, read_env
from inferenceflow.stack.locks import lock, stack_is_running, try_lock
from inferenceflow.stack.options import StackOptions
from inferenceflow.stack.ports import LOOPBACK
from inferenceflow.stack.process import wait_until

if TYPE_CHECKING:
    from inferenceflow.stack.stack import Stack


@dataclass(frozen=True)
class Connection:
    client: openai.OpenAI
    own_stack: "Stack | None" = None  # It stops when the command ends.

    def console_url(self, batch_id: str) -> str:
        return str(self.client.base_url.copy_with(userinfo=b"").join(f"../batches/{batch_id}"))


@contextlib.contextmanager
def connect(options: StackOptions, *, tell: Callable[[str], None] = say) -> Iterator[Connection]:
    """Yield a connection. `options` and `tell` are used only if a stack has to be started."""
    with contextlib.ExitStack() as cleanup:
        address: Mapping[str, str] = os.environ if os.environ.get("OPENAI_BASE_URL") else {}
        home, stack = Home(), None
        while not address:
            if address := _address_of_running_stack(home):
                cleanup.enter_context(lock(home.clients_lock, shared=True))
                break
            with contextlib.suppress(AlreadyRunningError):  # Another command was quicker.
                stack = cleanup.enter_context(_own_stack(options, tell))
                address = stack.client_env
        client = cleanup.enter_context(_client(address))
        with _as_client_errors(client):
            yield Connection(client, stack)


def connect_without_workers() -> contextlib.AbstractContextManager[Connection]:
    """Connect. A stopped stack is started without workers, so that no job advances meanwhile."""
    if not (os.environ.get("OPENAI_BASE_URL") or Home().stack_env.is_file()):
        raise ClientError(
            f"No stack has run in {Home().path}; run `inferenceflow up` first,"
            " or set OPENAI_BASE_URL and OPENAI_API_KEY."
        )
    return connect(StackOptions(workers=0), tell=lambda _: None)


@contextlib.contextmanager
def connect_through(client: openai.OpenAI) -> Iterator[Connection]:
    with _as_client_errors(client):
        yield Connection(client)


def _address_of_running_stack(home: Home) -> dict[str, str]:
    def settled() -> bool:
        return not stack_is_running(home) or home.client_env.exists()

    if not settled():
        say(f"Waiting for the stack in {home.path}, which is starting or stopping")
        wait_until(settled, float("inf"))
    return read_env(home.client_env) if stack_is_running(home) else {}


@contextlib.contextmanager
def _own_stack(options: StackOptions, tell: Callable[[str], None]) -> Iterator["Stack"]:
    from inferenceflow.stack.stack import Stack

    with Stack(options=options, say=tell) as stack:
        try:
            yield stack
            if stack.workers:
                _wait_for_other_clients(stack.home)
        finally:
            tell("Stopping the local stack")


def _wait_for_other_clients(home: Home) -> None:
    exclusive = try_lock(home.clients_lock)
    if not exclusive:
        say("Waiting for the other commands that use this stack; Ctrl-C stops it now")
    (exclusive or lock(home.clients_lock)).close()


def _client(address: Mapping[str, str]) -> openai.OpenAI:
    base_url = address["OPENAI_BASE_URL"]
    if not address.get("OPENAI_API_KEY"):
        raise ClientError("OPENAI_BASE_URL is set but OPENAI_API_KEY is not; set both, or neither.")
    if not base_url.startswith(("http://", "https://")):
        raise ClientError("OPENAI_BASE_URL is not a URL; write it as http://HOST:PORT/v1.")
    # A proxy in the environment is for other machines.
    is_local = urlsplit(base_url).hostname in (LOOPBACK, "localhost")
    return openai.OpenAI(
        base_url=base_url,
        api_key=address["OPENAI_API_KEY"],
        http_client=openai.DefaultHttpxClient(trust_env=not is_local),
    )


@contextlib.contextmanager
def _as_client_errors(client: openai.OpenAI) -> Iterator[None]:
    try:
        yield
    except openai.APIConnectionError as error:
        raise ClientError(
            f"Nothing answers at {client.base_url}; start the service, or correct OPENAI_BASE_URL."
        ) from error
    except openai.APIStatusError as error:
        message = error.body.get("message") if isinstance(error.body, dict) else None
        fallback = f"{client.base_url} answered {error.status_code}; check OPENAI_BASE_URL."
        raise ClientError(message or fallback) from error
