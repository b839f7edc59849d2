"""A job's decoded images, in storage. Those of a chunk of lines share one file: a *pack*.

A pack is a hidden `StoredFile`, so backups, the tenant's storage limit and purging all cover it.
"""

import base64
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from django.core.files import File
from django.core.files.storage import default_storage

from billing.models import Tenant
from scheduling.files import store
from scheduling.media.protocol import Page
from scheduling.models import Attachment, Job, StoredFile

_SPOOL_BYTES = 4 * 2**20
_FORGOTTEN_AT_ONCE = 20_000


class Entry(NamedTuple):
    """Where one image is in its pack."""

    offset: int
    size_bytes: int
    media_type: str
    width: int
    height: int


Location = tuple[str, Entry]  # With the pack's name in storage.


def image_url(digest: bytes, page: int) -> str:
    """What stands for a stored image in a request's body, until a worker runs it."""
    return f"attachment:{digest.hex()}/{page}"


class Pack:
    """A pack that is being written."""

    def __init__(self, tenant: Tenant) -> None:
        self._content = SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._entries: dict[bytes, list[Entry]] = {}
        self._file = StoredFile(tenant=tenant, purpose=StoredFile.Purpose.VISION)

    def add(self, digest: bytes, pages: Sequence[Page]) -> list[Entry]:
        self._entries[digest] = entries = []
        for page in pages:
            offset = self._content.tell()
            entries.append(
                Entry(offset, self._content.write(page.content), page.media_type, *page.size)
            )
        return entries

    def close(self) -> None:
        self._content.close()

    def save(self, job: Job) -> None:
        """Store the pack for a batch. Raises TooLargeError if its tenant has no room."""
        if self._entries:
            # A pack whose row was never committed is overwritten by the job's next attempt.
            with self.writing(f"{job.public_id}_images_{job.image_packs.count()}"):
                self.attach_to(job)

    @contextmanager
    def writing(self, name: str = "") -> Iterator[None]:
        """Write the bytes, before any lock is taken. Deletes them unless `attach_to` keeps them."""
        if not self._entries:
            yield
            return
        content = File(self._content)
        content.size = self._content.tell()
        self._content.seek(0)
        store.require_room(self._file.tenant, content.size, param=None)
        name = name or f"images_{secrets.token_hex(12)}"
        store.write_content(self._file, content, name=name, expires_after=None)
        is_kept = False
        try:
            yield
            is_kept = self._file.pk is not None
        finally:
            if not is_kept:
                default_storage.delete(self._file.storage_name)

    def attach_to(self, job: Job) -> None:
        """Make the images the job's, except for those that it has already."""
        if not self._entries:
            return
        if new := self._entries.keys() - stored_entries(job, self._entries).keys():
            self._file.images_of, self._file.expires_at = job, None
            self._file.save()
            Attachment.objects.bulk_create(
                Attachment(job=job, digest=digest, pack=self._file, entries=self._entries[digest])
                for digest in new
            )


def forget_removed_packs() -> None:
    """Delete the rows of ended jobs' packs, once the sweep has removed their bytes."""
    removed = StoredFile.objects.filter(images_of__isnull=False, storage_name="")
    ended = removed.exclude(images_of__status__in=Job.ACTIVE)
    StoredFile.objects.filter(pk__in=ended[:_FORGOTTEN_AT_ONCE]).delete()


def stored_entries(job: Job, digests: Collection[bytes]) -> dict[bytes, list[Entry]]:
    rows = Attachment.objects.filter(job=job, digest__in=list(digests))
    return {bytes(d): list(map(Entry._make, e)) for d, e in rows.values_list("digest", "entries")}


def locate(urls: Mapping[int, Collection[str]]) -> dict[tuple[int, str], Location]:
    """Where the images are that these jobs' requests name, by job id and URL."""
    digests = {url.partition(":")[2].partition("/")[0] for each in urls.values() for url in each}
    rows = Attachment.objects.filter(job__in=urls, digest__in=list(map(bytes.fromhex, digests)))
    columns = rows.values_list("job", "digest", "pack__storage_name", "entries")
    return {
        (job_id, image_url(bytes(digest), page)): (name, Entry._make(entry))
        for job_id, digest, name, entries in columns
        for page, entry in enumerate(entries)
        if name  # A restore may have found the pack missing.
    }


def read_as_data_urls(locations: Mapping[str, Location]) -> dict[str, str]:
    """Each image as a `data:` URL, without those whose pack is gone. This needs no database."""
    by_pack, data_urls = defaultdict(list), {}
    for url, (name, entry) in locations.items():
        by_pack[name].append((entry, url))
    for name, wanted in by_pack.items():
        with suppress(FileNotFoundError), default_storage.open(name, "rb") as pack:
            for entry, url in sorted(wanted):
                if pack.tell() != entry.offset:  # In a bucket, each seek is another request.
                    pack.seek(entry.offset)
                text = base64.b64encode(pack.read(entry.size_bytes)).decode()
                data_urls[url] = f"data:{entry.media_type};base64,{text}"
    return data_urls
