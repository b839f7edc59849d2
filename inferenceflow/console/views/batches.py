"""The tenant's batches: the list, one batch with its answers, and cancelling, retrying and
downloading."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.api.files import download_response
from inferenceflow.console import background
from inferenceflow.console.access import CustomerRequest, customer_page, form_digest
from inferenceflow.console.answers import answers_of
from inferenceflow.console.models import AnswerTable, Draft
from inferenceflow.console.paging import Cursor, newest_first
from inferenceflow.console.plots import Timeline
from scheduling.files import store
from scheduling.files.sizes import max_small_result_lines
from scheduling.intake.retrying import retry_job
from scheduling.jobs.queries import get_job, jobs_of, waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, Prediction

_FILTERS = {
    "running": Job.ACTIVE,
    "completed": [Job.Status.COMPLETED],
    "stopped": [Job.Status.FAILED, Job.Status.EXPIRED, Job.Status.CANCELLED],
}
_CANCELLABLE = (Job.Status.VALIDATING, Job.Status.IN_PROGRESS)


@customer_page("GET")
def batches(request: CustomerRequest) -> HttpResponse:
    jobs, status = jobs_of(request.customer.tenant), request.GET.get("status", "")
    chosen = jobs.filter(status__in=_FILTERS[status]) if status in _FILTERS else jobs
    page = newest_first(request, chosen)
    reasons = waiting_reasons(page.rows)
    context = {
        "page": page,
        "rows": [_state(job) | {"waiting_reason": reasons.get(job.pk)} for job in page.rows],
        "has_batches": bool(page.rows) or jobs.exists(),
        "filters": _FILTERS,
        "status": status,
    }
    return render(request, "console/batches.html", context)


@customer_page("GET")
def batch(request: CustomerRequest, batch_id: str) -> HttpResponse:
    tenant, only = request.customer.tenant, request.GET.get("only", "")
    job = get_job(tenant, batch_id)
    state, answers, table = _state(job), answers_of(job, Cursor.of(request), only), _table_of(job)
    files = store.files_of(tenant)
    prediction = state["prediction"]
    context = {
        "answers": answers,
        "only": only,
        "errors_by_code": sorted(job.errors_by_code.items()),
        "table": table,
        "is_live": state["is_active"] or answers.awaits_prompts or (table and not table.done_at),
        "timeline": prediction and Timeline.of(job, prediction, timezone.now()),
        "waiting_reason": waiting_reasons([job]).get(job.pk),
        "can_cancel": job.status in _CANCELLABLE,
        "retry": job.retries.last(),
        "has_bad_lines": any(error["line"] for error in job.errors),
        "stored": files.filter(pk__in=[job.input_file_id, job.output_file_id, job.error_file_id]),
    }
    return render(request, "console/batch.html", state | context)


@customer_page("GET", "POST")
def cancel(request: CustomerRequest, batch_id: str) -> HttpResponse:
    job = get_job(request.customer.tenant, batch_id)
    if request.method != "POST" and job.status in _CANCELLABLE:
        return render(request, "console/cancel.html", {"job": job})
    if request.method == "POST" and job.status != Job.Status.CANCELLED:
        try:
            cancel_job(job.pk)
        except DomainError as error:
            messages.error(request, str(error))
    return redirect("console:batch", job.public_id)


@customer_page("POST")
def retry(request: CustomerRequest, batch_id: str) -> HttpResponse:
    job = get_job(request.customer.tenant, batch_id)
    choices: dict[str, dict[str, Any]] = {
        "counter_offer": {"completion_window": job.counter_offer},
        "best_effort": {"strict": False},
        "skip_invalid": {"skip_invalid_lines": True},
    }
    changes = choices.get(request.POST.get("terms", ""), {})
    try:
        once = form_digest(request, changes)
        job = retry_job(request.customer.submitter, job, changes, idempotency_key=once)
    except DomainError as error:
        messages.error(request, str(error))
    return redirect("console:batch", job.public_id)


@customer_page("POST")
def rewrite_table(request: CustomerRequest, batch_id: str) -> HttpResponse:
    job = get_job(request.customer.tenant, batch_id)
    AnswerTable.objects.filter(job=job).exclude(error="").delete()
    return redirect("console:batch", job.public_id)


@customer_page("GET")
def download(request: CustomerRequest, file_id: str) -> HttpResponseBase:
    return download_response(store.get_file(request.customer.tenant, file_id))


def _state(job: Job) -> dict[str, Any]:
    is_active = job.status in Job.ACTIVE
    ended_at = None if is_active else getattr(job, f"{job.status}_at")
    prediction = _latest_prediction(job) if job.status == Job.Status.IN_PROGRESS else None
    finish_at = prediction.finish_at if prediction else job.completed_at
    return {
        "job": job,
        "name": (job.metadata or {}).get("name") or job.input_file.filename,
        "is_active": is_active,
        "ended_at": ended_at,
        "prediction": prediction,
        "is_late": bool(finish_at and finish_at > job.deadline_at),
    }


def _latest_prediction(job: Job) -> Prediction | None:
    return max(job.predictions.all(), key=lambda each: each.made_at, default=None)


def _table_of(job: Job) -> AnswerTable | None:
    """The table with an ended job's answers, if it came from one. The first look asks for it."""
    if job.status in Job.ACTIVE or not job.total_requests or job.purged_at:
        return None
    first = job
    while first.retry_of:
        first = first.retry_of
    drafts = Draft.objects.filter(batch_file=first.input_file_id).exclude(task_json="")
    if (draft := drafts.first()) is None:
        return None
    has_many = draft.request_count > max_small_result_lines()
    fields = {
        "tenant_id": job.tenant_id,
        "draft": draft,
        "is_large": draft.is_large or has_many or job.has_large_results,
    }
    table, is_new = AnswerTable.objects.get_or_create(job=job, defaults=fields)
    if is_new:
        background.request_run(job.tenant_id, table.is_large)
    return table
