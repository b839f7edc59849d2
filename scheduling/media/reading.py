"""Decode the attachments of request bodies, each distinct one once, and count their tokens."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.core.files.storage import default_storage

from billing.models import Tenant
from scheduling.files.store import files_of
from scheduling.media import sandbox
from scheduling.media.packs import Entry, Pack, image_url, stored_entries
from scheduling.media.protocol import Limits, Page, Task
from scheduling.models import Job, StoredFile
from scheduling.prompts.attachments import Source, find_sources, replace_sources
from scheduling.prompts.bodies import StoredImage
from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Vision

Body = dict[str, Any]

_MAX_KEPT_ERRORS = 1000
_POLL_SECONDS = 0.1


class OutOfTimeError(Exception):
    """The reader's time ran out. No attachment is to blame."""


@dataclass(slots=True)
class _Request:
    body: Body
    sources: list[Source] = field(default_factory=list)
    images: list[list[StoredImage]] = field(default_factory=list)  # Of its first sources.
    error: RequestError | None = None

    @property
    def next_source(self) -> Source | None:
        is_done = self.error or len(self.images) == len(self.sources)
        return None if is_done else self.sources[len(self.images)]


def limits_for(context: int) -> Limits:
    return Limits(
        pixels=settings.MAX_IMAGE_PIXELS,
        images=settings.MAX_REQUEST_IMAGES,
        tokens=context,
        cpu_seconds=settings.MAX_IMAGE_SECONDS,
    )


def uploaded_files(tenant: Tenant, sources: Collection[Source]) -> dict[str, StoredFile]:
    ids = [source.file_id for source in sources if source.file_id.isprintable() and source.file_id]
    return {file.public_id: file for file in files_of(tenant).filter(public_id__in=ids)}


def content_of(source: Source, file: StoredFile | None) -> bytes:
    """The source's base64, or the bytes of its file. Raises RequestError."""
    size = file.size_bytes if file else len(source.base64) * 3 // 4
    if size > (limit := settings.MAX_IMAGE_BYTES):
        message = f"The image or PDF has {size:,} bytes, and the limit is {limit:,}: compress it."
        raise RequestError(message, code="image_file_too_large")
    if not source.file_id:
        return source.base64
    try:
        if file:
            with default_storage.open(file.storage_name, "rb") as stream:
                return bytes(stream.read())
    except FileNotFoundError:  # It was deleted just now.
        pass
    raise RequestError(f"There is no file {source.file_id!a}.", code="image_file_not_found")


@dataclass(kw_only=True)
class ImageReader:
    tenant: Tenant
    vision: Vision
    context: int
    job: Job | None = None  # Whose stored images need no decoding again.
    threads: int = 1  # Each keeps one decoder process busy.
    ends_at: float = math.inf  # By `time.monotonic`. After it, OutOfTimeError is raised.
    sizes_only: bool = False
    on_progress: Callable[[], None] = lambda: None  # Called often, and may raise to stop.
    _errors: dict[bytes, RequestError] = field(default_factory=dict, init=False)
    _is_stopped: bool = field(default=False, init=False)

    def read(self, bodies: Sequence[Body], pack: Pack) -> list[Body | RequestError]:
        """Change each body to hold `StoredImage`s, or give its error. New images go in `pack`."""
        requests = [self._request(body) for body in bodies]
        sources = [source for request in requests for source in request.sources]
        known = stored_entries(self.job, {each.digest for each in sources}) if self.job else {}
        files = uploaded_files(self.tenant, sources)
        if len(self._errors) > _MAX_KEPT_ERRORS:
            self._errors.clear()
        # One attachment of each request at a time, so that decoding stops where a request fails.
        while waiting := [(each, source) for each in requests if (source := each.next_source)]:
            new = {source.digest: source for _, source in waiting if source.digest not in known}
            known |= self._decode([s for d, s in new.items() if d not in self._errors], files, pack)
            for request, source in waiting:
                self._add(request, source, known.get(source.digest) or self._errors[source.digest])
        for request in requests:
            if not request.error:
                replace_sources(request.body, request.images)
        return [request.error or request.body for request in requests]

    def _request(self, body: Body) -> _Request:
        try:
            sources = find_sources(body)
            limits_for(self.context).check_totals(images=len(sources))
        except RequestError as error:
            return _Request(body, error=error.with_traceback(None))
        return _Request(body, sources)

    def _add(self, request: _Request, source: Source, found: list[Entry] | RequestError) -> None:
        error = found if isinstance(found, RequestError) else None
        if isinstance(found, list):
            request.images.append(
                [self._image(source, page, entry) for page, entry in enumerate(found)]
            )
            images = [image for each in request.images for image in each]
            try:
                limits_for(self.context).check_totals(
                    images=len(images),
                    tokens=sum(image.tokens for image in images) if self.vision.is_exact else 0,
                    size_bytes=sum(image.size_bytes for image in images),
                )
            except RequestError as raised:
                error = raised
        if error:
            request.error = RequestError(str(error), code=error.code, param=source.param)

    def _image(self, source: Source, page: int, entry: Entry) -> StoredImage:
        tokens = self.vision.tokens(entry.width, entry.height)
        return StoredImage(image_url(source.digest, page), tokens, entry.size_bytes)

    def _decode(
        self, sources: list[Source], files: dict[str, StoredFile], pack: Pack
    ) -> dict[bytes, list[Entry]]:
        """Decode the sources into the pack, and keep the errors of those that fail."""
        decoded: dict[bytes, list[Entry]] = {}
        pending: dict[Future[list[Page]], bytes] = {}
        # The threads end with this call, since their process may fork later.
        with ThreadPoolExecutor(self.threads, "decoding") as threads:
            try:
                while sources or pending:
                    self.on_progress()
                    self._check_time()
                    if sources and len(pending) <= self.threads:  # Few files are in memory.
                        source = sources.pop(0)
                        with self._keeping_error(source.digest):
                            task = self._task(source, files.get(source.file_id))
                            future = threads.submit(sandbox.decode, task, self._check_time)
                            pending[future] = source.digest
                        continue
                    for future in wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done:
                        with self._keeping_error(digest := pending.pop(future)):
                            decoded[digest] = pack.add(digest, future.result())
            finally:
                self._is_stopped = bool(pending)
        return decoded

    def _task(self, source: Source, file: StoredFile | None) -> Task:
        return Task(
            content=content_of(source, file),
            is_base64=not source.file_id,
            vision=self.vision,
            limits=limits_for(self.context),
            sizes_only=self.sizes_only,
        )

    @contextmanager
    def _keeping_error(self, digest: bytes) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self._errors[digest] = error.with_traceback(None)  # Its frames hold the whole file.

    def _check_time(self) -> None:
        if self._is_stopped or time.monotonic() > self.ends_at:
            raise OutOfTimeError
