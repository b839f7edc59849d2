"""The ASGI handler. A call holds a thread only while code runs for it, never while it waits.

Django's own handler takes in a body before anything has checked it, keeps a thread for each open
request, and changes threads twice for each middleware. Here the middleware and a synchronous view
run in one visit to a thread. A call that has to wait, for its body or for an async view, visits
twice: the first pass stops short of the view, and the second makes the response.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import ExitStack
from typing import Any, cast

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler, ASGIRequest, get_script_prefix
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    StreamingHttpResponse,
    UnreadablePostError,
)
from django.urls import ResolverMatch, set_script_prefix
from rest_framework.exceptions import Throttled

from billing.errors import DomainError
from inferenceflow.api import bodies
from inferenceflow.api.errors import error_response
from inferenceflow.web import transfers
from inferenceflow.web.content_type import without_charset
from inferenceflow.web.limits import accepted_call, is_api_route
from inferenceflow.web.open_calls import OpenCalls
from inferenceflow.web.threads import FILE_THREADS, VIEW_THREADS
from inferenceflow.web.transfers import Receive

Send = Callable[[Mapping[str, Any]], Awaitable[None]]

# Closing a connection that the client still writes to may reset it before the refusal is read.
_LINGER_SECONDS = 2
_LARGE_BODY_BYTES = 2**20


class _Request(ASGIRequest):
    def __init__(self, scope: dict[str, Any]) -> None:
        headers = [
            (name, _clean_content_type(value) if name == b"content-type" else value)
            for name, value in scope["headers"]
        ]
        query = scope["query_string"].decode(errors="replace")
        self.body_file = transfers.new_body()
        super().__init__(scope | {"headers": headers, "query_string": query}, self.body_file)
        self.has_unread_body = bodies.has_body(self)
        self.is_first_pass = True
        self.outcome: asyncio.Future[Any] | None = None  # If set, it stands in for the view.
        self.cleanup = ExitStack()
        self.hang_up: asyncio.Task[None] | None = None  # Ends when the client has gone.


class _Paused(HttpResponse):
    """What the first pass returns for a call that has to wait. It is never sent."""


class Handler(ASGIHandler):
    chunk_size = transfers.BLOCK_BYTES

    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._open_calls = OpenCalls()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise ValueError(f"Only HTTP is served, not {scope['type']}.")
        # The server may cancel a call whose client has gone, but a thread cannot be stopped. The
        # call therefore ends by itself, and closes nothing that a thread still uses.
        task = asyncio.create_task(self._serve(_Request(scope), receive, send))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        await asyncio.shield(task)

    async def _serve(self, request: _Request, receive: Receive, send: Send) -> None:
        await VIEW_THREADS.serve_current_task()
        request.cleanup.callback(request.close)
        try:
            response = await VIEW_THREADS.run(self._pass, request)
            if isinstance(response, _Paused):
                response = await self._resume(request, receive)
            if request.has_unread_body:
                response["Connection"] = "close"
            linger = _LINGER_SECONDS if request.has_unread_body else 0
            sending = self.send_response(response, send)
            (await _until_hang_up(sending, request, receive, linger)).result()
        except RequestAborted:
            pass
        finally:
            if request.hang_up:
                request.hang_up.cancel()
            if _has_large_body(request):  # Deleting its temporary files takes time.
                await asyncio.to_thread(request.cleanup.close)
            else:
                request.cleanup.close()

    async def _resume(self, request: _Request, receive: Receive) -> HttpResponseBase:
        """Wait for the call's body and its async view, if it has them, then make its response."""
        route = cast(ResolverMatch, accepted_call(request).route)
        try:
            if request.has_unread_body:
                await _receive_body(request, receive)
        except (DomainError, OSError) as error:  # Too large, broken off, or the disk is full.
            request.outcome = asyncio.Future()
            request.outcome.set_exception(error)
        else:
            if _is_async(route):
                view = route.func(request, *route.args, **route.kwargs)
                request.outcome = await _until_hang_up(view, request, receive)
        request.is_first_pass = False
        copies_file = getattr(bodies.view_of(route.func), "copies_file", False)
        is_slow = not request.outcome and (copies_file or _has_large_body(request))
        return await (FILE_THREADS if is_slow else VIEW_THREADS).run(self._pass, request)

    def _pass(self, request: _Request) -> HttpResponseBase:
        set_script_prefix(get_script_prefix(request.scope))
        response = self.get_response(request)
        if isinstance(response, _Paused):
            return response
        if request.method == "HEAD" and isinstance(response, StreamingHttpResponse):
            response.streaming_content = ()
        response = transfers.as_stream(response)
        request.cleanup.callback(response.close)
        return response

    def _get_response(self, request: HttpRequest) -> HttpResponseBase:
        """The step inside all middleware, where Django calls the view."""
        request, call = cast(_Request, request), accepted_call(request)
        if request.outcome:
            return _response_of(request.outcome)
        if request.is_first_pass:
            try:
                request.cleanup.enter_context(self._open_calls.count(call.caller))
            except Throttled as error:
                return error_response(error)
            if call.route and (request.has_unread_body or _is_async(call.route)):
                return _Paused()
        return cast(HttpResponseBase, super()._get_response(request))  # type: ignore[misc]


async def _receive_body(request: _Request, receive: Receive) -> None:
    size = await transfers.receive_body(receive, request.body_file, bodies.limit_of(request))
    request.META["CONTENT_LENGTH"] = str(size)  # Django takes a body of unknown length as empty.
    request.has_unread_body = False


async def _until_hang_up(
    work: Coroutine[Any, Any, Any], request: _Request, receive: Receive, linger_seconds: float = 0
) -> asyncio.Task[Any]:
    """Run `work`, and return its ended task. If the client goes first, cancel it and raise."""
    task = asyncio.create_task(work)
    # One task serves the whole call: Gunicorn takes a cancelled `receive` for a hang-up.
    hang_up = request.hang_up or asyncio.create_task(transfers.wait_for_hang_up(receive))
    request.hang_up = hang_up
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if linger_seconds:
            await asyncio.wait([hang_up], timeout=linger_seconds)
    finally:
        task.cancel()
        await asyncio.wait([task])
    if task.cancelled():
        raise RequestAborted
    return task


def _response_of(outcome: asyncio.Future[Any]) -> HttpResponseBase:
    """The outcome's response. Its exception is raised here, for Django to report."""
    try:
        response = outcome.result()
    except (DomainError, UnreadablePostError) as error:
        return error_response(error)
    return cast(HttpResponseBase, response.render() if hasattr(response, "render") else response)


def _is_async(route: ResolverMatch) -> bool:
    """Whether the view is awaited here. That skips the CSRF check, so it is for the API alone."""
    return is_api_route(route) and iscoroutinefunction(route.func)


def _has_large_body(request: HttpRequest) -> bool:
    return (bodies.stated_size(request) or 0) > _LARGE_BODY_BYTES


def _clean_content_type(value: bytes) -> bytes:
    return without_charset(value.decode("latin-1")).encode("latin-1")
