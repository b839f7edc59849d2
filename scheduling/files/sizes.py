"""Whether a job's files are large, by what has to be read or written rather than what is stored."""

import gzip
import zlib

from django.conf import settings
from django.db.models import Sum

from scheduling.files.results import BODY_BYTES
from scheduling.files.store import open_file
from scheduling.intake.decoding import GZIP_MARK
from scheduling.models import Job, StoredFile

_RESULT_LINE_BYTES = 150  # What stands around an outcome's body on its line, roughly.


def unpacks_large(file: StoredFile) -> bool:
    """Found by unpacking up to the limit. A gzip's trailer gives only its last member's size."""
    with open_file(file) as stream:
        if stream.read(len(GZIP_MARK)) != GZIP_MARK:
            return False
        stream.seek(0)
        try:
            with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
                return unpacked.seek(settings.LARGE_FILE_BYTES + 1) > settings.LARGE_FILE_BYTES
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return False  # Validation gets no further either, and names the fault.


def has_large_results(job: Job) -> bool:
    """The answers are measured only if there are few. Their number does not tell their size."""
    room: int = settings.LARGE_FILE_BYTES - job.total_requests * _RESULT_LINE_BYTES
    return room < 0 or job.outcomes.aggregate(size=Sum(BODY_BYTES, default=0))["size"] > room
