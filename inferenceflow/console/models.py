"""What the console prepares in the background: uploads, drafts, answer tables and prompts."""

import json

from django.conf import settings
from django.db import models
from django.utils import timezone

from billing.models import ApiKey, Tenant
from inferenceflow.tables.task import Task
from scheduling.models import Job, StoredFile


class Step(models.Model):
    """Work on a file, which is too slow for a web request. `background.py` does it."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    is_large = models.BooleanField()  # Picks the control worker's queue.
    created_at = models.DateTimeField(default=timezone.now)
    attempts = models.PositiveSmallIntegerField(default=0)
    done_at = models.DateTimeField(null=True, db_index=True)
    error = models.TextField(blank=True)
    warnings = models.JSONField(default=list)

    class Meta:
        abstract = True

    @property
    def is_ready(self) -> bool:
        return bool(self.done_at and not self.error)


class Upload(Step):
    """An uploaded table or batch file and, once it is read, its first rows."""

    public_id = models.CharField(max_length=40, unique=True)
    file = models.ForeignKey(StoredFile, models.CASCADE, related_name="+")
    endpoint = models.CharField(max_length=40, blank=True)  # A batch file's. Empty for a table.
    columns = models.JSONField(default=list)
    image_columns = models.JSONField(default=list)  # Those that hold or name its images.
    first_rows = models.JSONField(default=list)
    row_count = models.PositiveIntegerField(default=0)

    def __str__(self) -> str:
        return self.public_id

    @property
    def is_table(self) -> bool:
        return not self.endpoint


class Draft(Step):
    """An upload with its prompt, turned into a batch file. A sample is also submitted at once."""

    public_id = models.CharField(max_length=40, unique=True)
    upload = models.ForeignKey(Upload, models.CASCADE, related_name="drafts")
    api_key = models.ForeignKey(ApiKey, models.SET_NULL, null=True, related_name="+")
    is_sample = models.BooleanField()
    form = models.JSONField(default=dict)  # As it was typed, to show it again.
    model = models.CharField(max_length=200, blank=True)
    task_json = models.TextField(blank=True)  # Text, since jsonb would reorder a schema's fields.
    batch_file = models.ForeignKey(StoredFile, models.CASCADE, null=True, related_name="+")
    request_count = models.PositiveIntegerField(default=0)
    sample_job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="+")

    def __str__(self) -> str:
        return self.public_id

    @property
    def task(self) -> Task:
        return Task(**json.loads(self.task_json))

    @property
    def endpoint(self) -> str:
        return self.upload.endpoint or self.task.endpoint


class AnswerTable(Step):
    """An uploaded table with the answers of a job, and of the jobs that it retried."""

    job = models.OneToOneField(Job, models.CASCADE, related_name="+")
    draft = models.ForeignKey(Draft, models.CASCADE, related_name="+")
    file = models.ForeignKey(StoredFile, models.CASCADE, null=True, related_name="+")

    def __str__(self) -> str:
        return f"answers of {self.job}"


class PromptIndex(Step):
    """A large batch file's prompts by line, since a request's row is deleted when it ends."""

    file = models.OneToOneField(StoredFile, models.CASCADE, related_name="+")

    def __str__(self) -> str:
        return f"prompts of {self.file}"


class PromptPage(models.Model):
    LINES = 100

    index = models.ForeignKey(PromptIndex, models.CASCADE, db_index=False, related_name="pages")
    number = models.PositiveIntegerField()  # A line's number, divided by `LINES`.
    prompts = models.JSONField()  # By line number: a text, or the fields of a `Prompt`.

    class Meta:
        constraints = [models.UniqueConstraint(name="one_prompt_page", fields=["index", "number"])]

    def __str__(self) -> str:
        return f"page {self.number} of {self.index}"


def is_large(file: StoredFile) -> bool:
    return bool(file.size_bytes > settings.LARGE_FILE_BYTES)
