"""A decoder process: it turns files into pages, under limits on its memory and its time.

A customer's file may crash a codec, or keep it busy for ever. That ends only this process.
"""

import binascii
import resource
import signal
import sys
from contextlib import closing
from multiprocessing.connection import Connection
from urllib.parse import unquote_to_bytes

import msgspec

from scheduling.media.images import ImageFile
from scheduling.media.pdfs import PdfFile
from scheduling.media.protocol import IDLE_SECONDS, SECONDS_PER_PAGE, Limits, Page, Reply, Task
from scheduling.prompts.errors import RequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_OTHER_STARTS = (b"\xff\xd8", b"\x89PNG", b"II*\0", b"MM\0*", b"PK\x03\x04")


def serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold a customer's image.
    while connection.poll(IDLE_SECONDS):
        task = msgspec.msgpack.decode(connection.recv_bytes(), type=Task)
        _set_limits(task.limits)
        reply = _answer(task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send_bytes(msgspec.msgpack.encode(reply))


def _set_limits(limits: Limits) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = limits.memory_bytes
    allowed = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, most))
    # CPU time, so that a busy machine refuses no more than an idle one. The signal kills.
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)


def _answer(task: Task) -> Reply:
    try:
        content = _from_base64(task.content) if task.is_base64 else task.content
        with closing(_open(content, task.limits)) as file:
            return Reply(_pages(file, task))
    except RequestError as error:
        return Reply(error=(error.code, str(error)))
    except MemoryError:
        message = "The image or PDF takes too much memory to decode: scale it down."
        return Reply(error=("image_too_large", message))
    except Exception as error:  # Each codec fails in its own way.
        cause = ascii(str(error))[1:-1][:120].rstrip(".")
        message = f"The image or PDF is damaged or cut short ({cause}): save it again."
        return Reply(error=("invalid_image", message))


def _pages(file: ImageFile | PdfFile, task: Task) -> list[Page]:
    count, limits = 1 if task.first_only else len(file), task.limits
    limits.check_totals(images=count)
    sizes = [task.vision.fit(*file.size(index)) for index in range(count)]
    if task.vision.is_exact:
        limits.check_totals(images=count, tokens=sum(task.vision.tokens(*size) for size in sizes))
    if task.sizes_only:
        return [Page(size) for size in sizes]
    pages: list[Page] = []
    for index, size in enumerate(sizes):
        pages.append(file.page(index, size))
        limits.check_totals(images=count, size_bytes=sum(len(page.content) for page in pages))
        seconds_left, _ = signal.getitimer(signal.ITIMER_PROF)
        signal.setitimer(signal.ITIMER_PROF, seconds_left + SECONDS_PER_PAGE)
    return pages


def _open(content: bytes, limits: Limits) -> ImageFile | PdfFile:
    """The bytes decide the format, whatever a media type or a filename says."""
    if not content:
        raise RequestError("The image or PDF is empty.", code="empty_image_file")
    # Viewers accept a PDF whose header follows some other bytes. An image or a ZIP may hold one.
    is_pdf = b"%PDF-" in content[:1024] and not content.startswith(_OTHER_STARTS)
    return (PdfFile if is_pdf else ImageFile)(content, limits)


def _from_base64(text: bytes) -> bytes:
    """Decode base64, also with line breaks, escapes, URL-safe letters or no padding."""
    text = unquote_to_bytes(text).translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        hint = ": it is Python's text for bytes, so call .decode()" if text[:2] == b"b'" else ""
        message = f"The data is not valid base64{hint}."
        raise RequestError(message, code="invalid_base64_image") from None


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
