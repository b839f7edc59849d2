"""A job without a running control plane."""

from django.core.files.base import ContentFile

from scheduling.background import run_inline
from scheduling.files.store import save_upload
from scheduling.intake.submission import Submission, submit_job
from tests.factories import chat_line, jsonl


def admitted_job(customer):
    content = ContentFile(jsonl([chat_line("a")]))
    file = save_upload(customer.tenant, content, filename="in.jsonl")
    job = submit_job(customer.key, Submission(file.public_id, "/v1/chat/completions", "1h"))
    run_inline(customer.tenant.pk, large=False)
    job.refresh_from_db()
    return job
