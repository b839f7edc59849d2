"""Whether a job's files count as large, by uncompressed size. This picks its Celery queue."""

import gzip
import zlib

from django.conf import settings
from django.db.models import Sum

from scheduling.files.decoding import GZIP_MARK
from scheduling.files.results import BODY_BYTES
from scheduling.files.store import open_file
from scheduling.models import Job, StoredFile

_LINE_BYTES = 150  # Roughly, a result line without its body.
_SHORT_BODY_BYTES = 250


def unpacks_large(file: StoredFile) -> bool:
    """Whether a gzip unpacks past the limit. Its trailer has only the last member's size."""
    limit: int = settings.LARGE_FILE_BYTES
    with open_file(file) as stream:
        if stream.read(len(GZIP_MARK)) != GZIP_MARK:
            return False
        stream.seek(0)
        try:
            with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
                return unpacked.seek(limit + 1) > limit
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return False  # Validation stops at the same place, and reports the error.


def max_small_result_lines() -> int:
    """The line count above which a job's results are large, however short its answers."""
    return int(settings.LARGE_FILE_BYTES) // (_LINE_BYTES + _SHORT_BODY_BYTES)


def has_large_results(job: Job) -> bool:
    """Whether the job's results are over the limit, as even a few embeddings may be."""
    bodies: int = job.outcomes.aggregate(size=Sum(BODY_BYTES, default=0))["size"]
    return bool(bodies + job.total_requests * _LINE_BYTES > settings.LARGE_FILE_BYTES)
