"""Deletes what the console derived from a file, once that file is gone."""

from datetime import timedelta

from django.utils import timezone

from inferenceflow.console.models import AnswerTable, Draft, PromptIndex, Upload
from scheduling.files.store import deleted_or_expired
from scheduling.models import StoredFile

DRAFT_LIFETIME = timedelta(days=1)


def purge() -> None:
    now = timezone.now()
    stale = AnswerTable.objects.filter(
        deleted_or_expired("job__output_file__")
        | deleted_or_expired("job__error_file__")
        | deleted_or_expired("draft__upload__file__")
        | deleted_or_expired("file__")
    )
    unsent = Draft.objects.filter(created_at__lt=now - DRAFT_LIFETIME, batch_file__jobs=None)
    for files in (stale.values("file"), unsent.exclude(task_json="").values("batch_file")):
        # The sweep removes the bytes of files that are marked so.
        StoredFile.objects.filter(pk__in=files, deleted_at=None).update(deleted_at=now)
    for rows in (
        stale,
        unsent,
        Upload.objects.filter(deleted_or_expired("file__")),
        PromptIndex.objects.filter(deleted_or_expired("file__")),
    ):
        rows.exclude(done_at=None).delete()
