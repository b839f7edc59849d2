"""The `/v1/batches` routes, which show a job as OpenAI's batch object."""

import math
from collections.abc import Sequence
from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api import submissions
from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, UnixTime, validated
from inferenceflow.api.paging import PageQuery, list_of, list_response, page_of
from inferenceflow.api.submissions import IDEMPOTENCY_KEY, BatchRequest, Terms
from scheduling.intake.retrying import retry_job
from scheduling.intake.submission import submit_job
from scheduling.jobs.queries import get_job, jobs_of, waiting_reasons
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, Prediction


class RequestCounts(serializers.Serializer[Job]):
    total = serializers.IntegerField(
        source="total_requests", help_text="The file's lines; 0 until it is validated."
    )
    completed = serializers.IntegerField(
        source="answered_requests", help_text="Lines that were answered, and billed."
    )
    failed = serializers.IntegerField(
        source="failed_requests", help_text="Lines that were rejected or not run. They are free."
    )


class InputTokensDetails(serializers.Serializer[Job]):
    cached_tokens = serializers.IntegerField(
        help_text="Input found in the prefix cache, or in an equal line. It is billed as other "
        "input."
    )


class OutputTokensDetails(serializers.Serializer[Job]):
    reasoning_tokens = serializers.IntegerField(help_text="Output spent on thinking.")


class BatchUsage(serializers.Serializer[Job]):
    input_tokens = serializers.IntegerField(help_text="Billed input, by the model's tokenizer.")
    input_tokens_details = InputTokensDetails(source="*", help_text="Parts of `input_tokens`.")
    output_tokens = serializers.IntegerField(help_text="Billed output, thinking included.")
    output_tokens_details = OutputTokensDetails(source="*", help_text="Parts of `output_tokens`.")
    total_tokens = serializers.SerializerMethodField(help_text="Input and output together.")

    def get_total_tokens(self, job: Job) -> int:
        return job.input_tokens + job.output_tokens


class PredictionSerializer(serializers.Serializer[Prediction]):
    finish_at = serializers.SerializerMethodField(help_text="The most likely finish: the median.")
    finish_by = serializers.SerializerMethodField(
        help_text="A 95% upper bound on the finish. It is an estimate, not a promise."
    )
    calibrated = serializers.BooleanField(
        help_text="Whether the workers' speed is known well enough for a promise."
    )
    source = serializers.CharField(  # type: ignore[assignment]
        help_text="The measurements that it rests on, in words."
    )

    def get_finish_at(self, prediction: Prediction) -> int:
        return int(prediction.finish_at.timestamp())

    def get_finish_by(self, prediction: Prediction) -> int:
        return math.ceil(prediction.finish_by.timestamp())


class BatchExtension(serializers.Serializer[Job]):
    cost_micro_usd = serializers.IntegerField(
        source="hold.cost_micro_usd", default=0, help_text="Charged so far, after any refund."
    )
    held_micro_usd = serializers.IntegerField(
        source="hold.held_micro_usd",
        default=0,
        help_text="Credit still set aside for it. What it does not use returns to the wallet.",
    )
    deadline_at = UnixTime(
        help_text="The creation time plus `completion_window`. A late batch goes on, repriced at "
        "the cheapest tier unless it waited for credit."
    )
    waiting_reason = serializers.SerializerMethodField(
        help_text="Why nothing runs just now, as a sentence."
    )
    errors_by_code = serializers.DictField(
        child=serializers.IntegerField(),
        help_text="The number of failed lines for each error code.",
    )
    prediction = serializers.SerializerMethodField(
        help_text="The latest predicted finish; the first, once the batch has ended. Null until "
        "the workers' speed is known."
    )
    first_prediction = serializers.SerializerMethodField(
        help_text="The first predicted finish, to compare with the real one."
    )
    counter_offer = serializers.SerializerMethodField(
        help_text="After a promise was refused, the shortest `completion_window` that could be "
        "promised then. Retry the batch with it to accept."
    )
    retry_of = serializers.CharField(
        source="retry_of.public_id",
        allow_null=True,
        help_text="The batch whose unanswered lines this one runs.",
    )

    @extend_schema_field(PredictionSerializer(allow_null=True))
    def get_prediction(self, job: Job) -> Any:
        """The latest prediction while the batch runs. Afterwards the first, for comparison."""
        return _prediction(job, is_first=job.status not in Job.ACTIVE)

    @extend_schema_field(PredictionSerializer(allow_null=True))
    def get_first_prediction(self, job: Job) -> Any:
        return _prediction(job, is_first=True)

    def get_counter_offer(self, job: Job) -> str | None:
        return job.counter_offer or None

    def get_waiting_reason(self, job: Job) -> str | None:
        reasons: dict[int, str] = self.context["waiting_reasons"]
        return reasons.get(job.pk)


class BatchError(serializers.Serializer[Any]):
    code = serializers.CharField(
        help_text="The cause, for programs, such as `insufficient_credit`, or "
        "`deadline_unachievable` for a refused promise."
    )
    message = serializers.CharField(help_text="The cause, and what to do about it.")
    param = serializers.CharField(allow_null=True, help_text="The field at fault.")
    line = serializers.IntegerField(
        allow_null=True, help_text="The input file's line at fault, from 1."
    )


class BatchErrors(serializers.Serializer[Any]):
    object = Constant("list")
    data = BatchError(  # type: ignore[assignment]
        many=True, help_text="The refusal, or the first 100 malformed lines."
    )


class BatchSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id", help_text="The batch's id.")
    object = Constant("batch")
    endpoint = serializers.ChoiceField(Job.Endpoint.values, help_text="The endpoint of every line.")
    model = serializers.CharField(
        source="model.name",
        allow_null=True,
        help_text="The model of every line; null until the file is validated.",
    )
    completion_window = serializers.CharField(
        help_text="The time from creation to the deadline, such as `6h`."
    )
    status = serializers.ChoiceField(
        Job.Status.values,
        help_text="`completed`, `failed`, `expired` and `cancelled` are final. `completed` does "
        "not mean that every line was answered: see `request_counts`.",
    )
    input_file_id = serializers.CharField(
        source="input_file.public_id", help_text="The file of requests."
    )
    output_file_id = serializers.CharField(
        source="output_file.public_id",
        allow_null=True,
        help_text="The file of answered lines, once the batch has ended with any.",
    )
    error_file_id = serializers.CharField(
        source="error_file.public_id",
        allow_null=True,
        help_text="The file of rejected and unrun lines, once the batch has ended with any.",
    )
    errors = serializers.SerializerMethodField(  # type: ignore[assignment]
        help_text="Why the batch is `failed`. A failed batch costs nothing."
    )
    created_at = UnixTime(help_text="When it was created.")
    expires_at = UnixTime(
        help_text="When its unanswered lines are given up: 24 hours after its creation, or at its "
        "deadline if that is later."
    )
    in_progress_at = UnixTime(allow_null=True, help_text="When it was admitted.")
    finalizing_at = UnixTime(allow_null=True, help_text="When its last request ended.")
    completed_at = UnixTime(allow_null=True, help_text="When its result files were ready.")
    failed_at = UnixTime(allow_null=True, help_text="When it was refused.")
    expired_at = UnixTime(allow_null=True, help_text="When it ended as `expired`.")
    cancelling_at = UnixTime(allow_null=True, help_text="When it was asked to stop.")
    cancelled_at = UnixTime(allow_null=True, help_text="When it ended as `cancelled`.")
    request_counts = RequestCounts(source="*", help_text="Its progress, in lines.")
    usage = BatchUsage(source="*", help_text="The tokens of the answered lines.")
    metadata = serializers.DictField(
        child=serializers.CharField(),
        allow_null=True,
        help_text="The pairs that it was created with.",
    )
    inferenceflow = BatchExtension(
        source="*",
        help_text="What InferenceFlow adds to OpenAI's batch: its cost, deadline and forecast.",
    )

    @extend_schema_field(BatchErrors(allow_null=True))
    def get_errors(self, job: Job) -> dict[str, Any] | None:
        return {"object": "list", "data": job.errors} if job.errors else None


class BatchesView(TenantView):
    @extend_schema("listBatches", parameters=[PageQuery], responses=list_of(BatchSerializer))
    def get(self, request: Request) -> Response:
        """List batches, the newest first."""
        query = validated(PageQuery, request.query_params)
        page, has_more = page_of(jobs_of(self.tenant), self.tenant, **query)
        return list_response(_batches(page), has_more=has_more)

    @extend_schema(
        "createBatch", [IDEMPOTENCY_KEY], request=BatchRequest, responses=BatchSerializer
    )
    def post(self, request: Request) -> Response:
        """Create a batch.

        It is validated and admitted afterwards: a refusal turns it `failed`, at no cost. With
        `admission` set to `strict`, it runs only if its deadline can be promised. Upload its file
        first, and put that file's id in the example.
        """
        job = submit_job(
            self.api_key,
            submissions.submission_of(request),
            idempotency_key=submissions.idempotency_key_of(request),
            is_retry=submissions.is_retry(request),
        )
        return _batch_response(job)


class BatchView(TenantView):
    @extend_schema("retrieveBatch", responses=BatchSerializer)
    def get(self, request: Request, batch_id: str) -> Response:
        """Get a batch, with its progress, cost and predicted finish."""
        return _batch_response(get_job(self.tenant, batch_id))


class BatchCancelView(TenantView):
    @extend_schema("cancelBatch", request=None, responses=BatchSerializer)
    def post(self, request: Request, batch_id: str) -> Response:
        """Cancel a batch, keeping what has been answered.

        The answers so far are billed. The other lines go to the error file, and are free.
        """
        cancel_job(get_job(self.tenant, batch_id).pk)
        return _batch_response(get_job(self.tenant, batch_id))


class BatchRetryView(TenantView):
    @extend_schema("retryBatch", [IDEMPOTENCY_KEY], request=Terms, responses=BatchSerializer)
    def post(self, request: Request, batch_id: str) -> Response:
        """Create a batch of the lines that an ended one did not answer.

        It has the old batch's terms, except those in the body. A refused batch is retried whole,
        which is how to accept a `counter_offer`. No line is paid for twice.
        """
        retry = retry_job(
            self.api_key,
            get_job(self.tenant, batch_id),
            submissions.changed_terms(request),
            idempotency_key=submissions.idempotency_key_of(request),
            is_retry=submissions.is_retry(request),
        )
        return _batch_response(retry)


def _prediction(job: Job, *, is_first: bool) -> Any:
    found = [each for each in job.predictions.all() if each.is_first == is_first]
    return PredictionSerializer(found[0]).data if found else None


def _batches(jobs: Sequence[Job]) -> Any:
    return BatchSerializer(jobs, many=True, context={"waiting_reasons": waiting_reasons(jobs)}).data


def _batch_response(job: Job) -> Response:
    return Response(_batches([job])[0])
