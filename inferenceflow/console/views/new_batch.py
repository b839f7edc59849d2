"""A new batch, in three pages: the upload, the prompt with its sample, and the deadline."""

import json
from dataclasses import asdict, replace
from typing import Any, TypeVar

from django.conf import settings
from django.contrib import messages
from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from billing.errors import DomainError, NotFoundError
from inferenceflow.api.bodies import BodyLimit, default_limit
from inferenceflow.api.files import FORM_BYTES
from inferenceflow.console import background
from inferenceflow.console.access import SESSION_ENDED, CustomerRequest, customer_page, form_digest
from inferenceflow.console.answers import answers_of
from inferenceflow.console.forms import PromptForm, TermsForm
from inferenceflow.console.models import Draft, Upload, is_large
from inferenceflow.console.paging import Cursor
from inferenceflow.sign_in import sessions
from scheduling.files import store
from scheduling.intake.quotes import quote
from scheduling.intake.submission import Submission, submit_job
from scheduling.jobs.queries import jobs_of, waiting_reasons
from scheduling.models import Job

_Row = TypeVar("_Row", Upload, Draft)
_RECENT_UPLOADS = 5


@customer_page("GET", "POST")
def upload_page(request: CustomerRequest) -> HttpResponse:
    limit, tenant = settings.MAX_FILE_BYTES, request.customer.tenant
    if request.method == "POST":
        try:
            return _receive_upload(request)
        except DomainError as error:
            messages.error(request, str(error))
    uploads = Upload.objects.filter(tenant=tenant, file__in=store.files_of(tenant), error="")
    recent = uploads.select_related("file").order_by("-pk")[:_RECENT_UPLOADS]
    return render(request, "console/upload.html", {"max_bytes": limit, "recent": recent})


def _upload_limit(request: HttpRequest) -> BodyLimit:
    """A file's limit for a customer, and the usual small one for anyone else."""
    if sessions.customer_of(request) is None:
        return replace(default_limit(request), message=SESSION_ENDED)
    limit = settings.MAX_FILE_BYTES
    return BodyLimit(limit + FORM_BYTES, f"A file is at most {limit:,} bytes: split it.")


vars(upload_page)["body_limit"] = _upload_limit


def _receive_upload(request: CustomerRequest) -> HttpResponse:
    tenant, content = request.customer.tenant, request.FILES.get("file")
    if not isinstance(content, UploadedFile) or not content.size:
        raise DomainError("Choose a file that is not empty.")
    public_id = f"upload_{form_digest(request, content.name, content.size)[:24]}"
    if not Upload.objects.filter(public_id=public_id).exists():
        file = store.save_upload(tenant, content, filename=content.name or "")
        fields = {"tenant": tenant, "file": file, "is_large": is_large(file)}
        upload, is_new = Upload.objects.get_or_create(public_id=public_id, defaults=fields)
        if not is_new:  # The other click of a double click came first.
            store.delete_file(tenant, file.public_id)
        background.request_run(tenant.pk, upload.is_large)
    return redirect("console:prompt", public_id)


@customer_page("GET", "POST")
def prompt_page(request: CustomerRequest, upload_id: str) -> HttpResponse:
    upload = _find(Upload.objects.filter(tenant=request.customer.tenant), upload_id)
    draft_id = request.GET.get("draft")
    draft = _find(upload.drafts.all(), draft_id) if draft_id else None
    columns = _placeholders(upload)
    images = [name for index, name in enumerate(columns) if index in upload.image_columns]
    form = PromptForm(initial=draft.form if draft else {})
    if images and not draft:
        form.initial["model"] = next(iter(form.vision_models), "")
        form.initial["prompt"] = f"{{{images[0]}}}\n"
    if request.method == "POST" and upload.is_ready:
        form = PromptForm(request.POST)
        if not upload.is_table or form.is_valid():
            return _make_draft(request, upload, form)
    context = {
        "upload": upload,
        "draft": draft,
        "form": form,
        "columns": columns,
        "image_columns": images,
    }
    return render(request, "console/prompt.html", context | _sample(draft))


def _make_draft(request: CustomerRequest, upload: Upload, form: PromptForm) -> HttpResponse:
    fields: dict[str, Any] = {"is_sample": "sample" in request.POST}
    if upload.is_table:
        fields["form"], fields["model"] = form.cleaned_data, form.cleaned_data["model"]
        fields["task_json"] = json.dumps(asdict(form.task))
    public_id = f"draft_{form_digest(request, fields)[:24]}"
    fields |= {
        "tenant": upload.tenant,
        "api_key": request.customer.key,
        "is_large": upload.is_large,
    }
    draft, _ = upload.drafts.get_or_create(public_id=public_id, defaults=fields)
    background.request_run(draft.tenant_id, draft.is_large)
    if draft.is_sample:
        return redirect(f"{_prompt_url(draft)}#sample")
    return redirect("console:deadline", draft.public_id)


def _placeholders(upload: Upload) -> list[str]:
    """What to write in braces for each column: its name or, where that is unclear, its position."""

    def is_clear(name: str) -> bool:
        is_plain = name.strip() and name.isprintable() and not {"{", "}", "…"} & set(name)
        return bool(is_plain) and upload.columns.count(name) == 1

    return [name if is_clear(name) else f"#{n}" for n, name in enumerate(upload.columns, 1)]


def _sample(draft: Draft | None) -> dict[str, Any]:
    if draft is None or draft.sample_job is None:
        return {}
    job = draft.sample_job
    return {
        "job": job,
        "is_active": job.status in Job.ACTIVE,
        "waiting_reason": waiting_reasons([job]).get(job.pk),
        "answers": answers_of(job, Cursor(None, is_backwards=False)),
    }


@customer_page("GET", "POST")
def deadline_page(request: CustomerRequest, draft_id: str) -> HttpResponse:
    tenant = request.customer.tenant
    draft = _find(Draft.objects.filter(tenant=tenant, is_sample=False), draft_id)
    if draft.error:
        return redirect(_prompt_url(draft))
    form = TermsForm(request.POST if request.method == "POST" else None)
    context: dict[str, Any] = {"draft": draft, "form": form, "back": _prompt_url(draft)}
    if draft.done_at and (file := draft.batch_file):
        try:
            if form.is_valid():
                name = {"name": draft.upload.file.filename}
                job = submit_job(
                    request.customer.submitter,
                    Submission(file.public_id, draft.endpoint, metadata=name, **form.terms),
                    idempotency_key=form_digest(request, form.terms),
                )
                return redirect("console:batch", job.public_id)
        except DomainError as error:
            form.add_error(None, str(error))
        try:
            context["quotes"] = quote(tenant, file.public_id, draft.endpoint)
        except DomainError as error:
            context["refusal"] = error
        context["earlier"] = jobs_of(tenant).filter(input_file=file).last()
    return render(request, "console/deadline.html", context)


def _prompt_url(draft: Draft) -> str:
    return reverse("console:prompt", args=[draft.upload.public_id], query={"draft": str(draft)})


def _find(rows: QuerySet[_Row], public_id: str) -> _Row:
    if row := rows.filter(public_id=public_id).first() if public_id.isprintable() else None:
        return row
    raise NotFoundError("There is no such upload or draft. It may have expired.")
