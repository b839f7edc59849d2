"""Whether a job's files are large, by what has to be read or written rather than what is stored."""

import gzip
import zlib

from django.conf import settings
from django.db.models import Sum

from scheduling.files.decoding import GZIP_MARK
from scheduling.files.results import BODY_BYTES
from scheduling.files.store import open_file
from scheduling.models import Job, StoredFile

_LINE_BYTES = 150  # What stands around an outcome's body on its line, roughly.
_SHORT_BODY_BYTES = 250


def unpacks_large(file: StoredFile) -> bool:
    """Found by unpacking up to the limit. A gzip's trailer gives only its last member's size."""
    limit: int = settings.LARGE_FILE_BYTES
    with open_file(file) as stream:
        if stream.read(len(GZIP_MARK)) != GZIP_MARK:
            return False
        stream.seek(0)
        try:
            with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
                return unpacked.seek(limit + 1) > limit
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return False  # Validation gets no further either, and names the fault.


def most_small_results() -> int:
    """With more lines than this, a job's results are large however short its answers."""
    return int(settings.LARGE_FILE_BYTES) // (_LINE_BYTES + _SHORT_BODY_BYTES)


def has_large_results(job: Job) -> bool:
    """Even a few answers may be large, as lists of embeddings are."""
    bodies: int = job.outcomes.aggregate(size=Sum(BODY_BYTES, default=0))["size"]
    return bool(bodies + job.total_requests * _LINE_BYTES > settings.LARGE_FILE_BYTES)
