"""Whether a job's files count as large, by uncompressed size. This picks its Celery queue."""

import gzip
import io
import zlib
from collections.abc import Sequence

from django.conf import settings
from django.db.models import Sum

from scheduling.files.decoding import GZIP_MARK
from scheduling.files.results import BODY_BYTES
from scheduling.models import Job, Outcome

_LINE_BYTES = 150  # Roughly, a result line without its body.
_SHORT_BODY_BYTES = 250


def unpacks_large(content: bytes) -> bool:
    """Whether a gzip unpacks past the limit. Its trailer has only the last member's size."""
    limit: int = settings.LARGE_FILE_BYTES
    if not content.startswith(GZIP_MARK):
        return False
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(content), mode="rb") as unpacked:
            return unpacked.seek(limit + 1) > limit
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False  # Validation stops at the same place, and reports the error.


def max_small_result_lines() -> int:
    """The line count above which a job's results are large, however short its answers."""
    return int(settings.LARGE_FILE_BYTES) // (_LINE_BYTES + _SHORT_BODY_BYTES)


def result_bytes(jobs: Sequence[Job]) -> list[int]:
    """Roughly, the size of each job's results. Even a few embeddings may be large."""
    outcomes = Outcome.objects.filter(job__in=jobs)
    bodies = dict(outcomes.values_list("job").annotate(size=Sum(BODY_BYTES)))
    return [bodies.get(job.pk, 0) + job.total_requests * _LINE_BYTES for job in jobs]
