"""Receiving and sending bodies under ASGI, a block at a time and with no thread between blocks."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import IO, Any, cast

from django.http import (
    FileResponse,
    HttpResponse,
    HttpResponseBase,
    StreamingHttpResponse,
    UnreadablePostError,
)

from inferenceflow.api.bodies import BodyLimit
from inferenceflow.web.threads import VIEW_THREADS

Receive = Callable[[], Awaitable[Mapping[str, Any]]]

BLOCK_BYTES = 2**17  # A body that is larger waits for its client on disk, not in memory.


def new_body() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(BLOCK_BYTES)


async def receive_body(receive: Receive, body: IO[bytes], limit: BodyLimit) -> int:
    """Write the request's body to `body`, and return its size in bytes."""
    size, has_more = 0, True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise UnreadablePostError("The client has gone, or has stalled.")
        block, has_more = message.get("body", b""), message.get("more_body", False)
        size += len(block)
        if size > limit.max_bytes:
            raise limit.error()
        if size > BLOCK_BYTES:
            await asyncio.to_thread(body.write, block)
        else:
            body.write(block)
    body.seek(0)
    return size


async def wait_for_hang_up(receive: Receive) -> None:
    """Return when the client has gone. Whatever it still sends is dropped."""
    while (await receive())["type"] != "http.disconnect":
        pass


def as_stream(response: HttpResponseBase) -> HttpResponseBase:
    """The response in a form that is sent with flat memory. It may write to disk.

    Under ASGI, Django would read a synchronous iterator to its end before it sent anything.
    """
    if isinstance(response, HttpResponse) and len(response.content) > 2 * BLOCK_BYTES:
        response = _on_disk(response)
    if isinstance(response, StreamingHttpResponse) and not response.is_async:
        blocks = cast(Iterator[bytes], response.streaming_content)
        if isinstance(response, FileResponse):
            response.block_size = BLOCK_BYTES
            response.streaming_content = _read_in_threads(blocks, asyncio.to_thread)
        else:  # It may query the database.
            response.streaming_content = _read_in_threads(blocks, VIEW_THREADS.run)
    return response


def _on_disk(response: HttpResponse) -> FileResponse:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the response closes it.
    file.write(response.content)
    file.seek(0)
    copy = FileResponse(file, status=response.status_code)
    copy.headers, copy.cookies = response.headers, response.cookies
    response.content = b""
    return copy


async def _read_in_threads(
    blocks: Iterator[bytes], run: Callable[..., Awaitable[Any]]
) -> AsyncIterator[bytes]:
    while (block := await run(next, blocks, None)) is not None:
        yield block
