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
    total = serializers.IntegerField(source="total_requests")
    completed = serializers.IntegerField(source="answered_requests")
    failed = serializers.IntegerField(source="failed_requests")


class InputTokensDetails(serializers.Serializer[Job]):
    cached_tokens = serializers.IntegerField()


class OutputTokensDetails(serializers.Serializer[Job]):
    reasoning_tokens = serializers.IntegerField()


class BatchUsage(serializers.Serializer[Job]):
    input_tokens = serializers.IntegerField()
    input_tokens_details = InputTokensDetails(source="*")
    output_tokens = serializers.IntegerField()
    output_tokens_details = OutputTokensDetails(source="*")
    total_tokens = serializers.SerializerMethodField()

    def get_total_tokens(self, job: Job) -> int:
        return job.input_tokens + job.output_tokens


class PredictionSerializer(serializers.Serializer[Prediction]):
    finish_at = serializers.SerializerMethodField()
    finish_by = serializers.SerializerMethodField()
    calibrated = serializers.BooleanField()
    source = serializers.CharField()  # type: ignore[assignment]

    def get_finish_at(self, prediction: Prediction) -> int:
        return int(prediction.finish_at.timestamp())

    def get_finish_by(self, prediction: Prediction) -> int:
        return math.ceil(prediction.finish_by.timestamp())


class BatchExtension(serializers.Serializer[Job]):
    cost_micro_usd = serializers.IntegerField(source="hold.cost_micro_usd", default=0)
    held_micro_usd = serializers.IntegerField(source="hold.held_micro_usd", default=0)
    deadline_at = UnixTime()
    waiting_reason = serializers.SerializerMethodField()
    errors_by_code = serializers.DictField(child=serializers.IntegerField())
    prediction = serializers.SerializerMethodField()
    first_prediction = serializers.SerializerMethodField()
    counter_offer = serializers.SerializerMethodField()
    retry_of = serializers.CharField(source="retry_of.public_id", allow_null=True)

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
    code = serializers.CharField()
    message = serializers.CharField()
    param = serializers.CharField(allow_null=True)
    line = serializers.IntegerField(allow_null=True)


class BatchErrors(serializers.Serializer[Any]):
    object = Constant("list")
    data = BatchError(many=True)  # type: ignore[assignment]


class BatchSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id")
    object = Constant("batch")
    endpoint = serializers.ChoiceField(Job.Endpoint.values)
    model = serializers.CharField(source="revision.served_model.name", allow_null=True)
    completion_window = serializers.CharField()
    status = serializers.ChoiceField(Job.Status.values)
    input_file_id = serializers.CharField(source="input_file.public_id")
    output_file_id = serializers.CharField(source="output_file.public_id", allow_null=True)
    error_file_id = serializers.CharField(source="error_file.public_id", allow_null=True)
    errors = serializers.SerializerMethodField()  # type: ignore[assignment]
    created_at = UnixTime()
    expires_at = UnixTime()
    in_progress_at = UnixTime(allow_null=True)
    finalizing_at = UnixTime(allow_null=True)
    completed_at = UnixTime(allow_null=True)
    failed_at = UnixTime(allow_null=True)
    expired_at = UnixTime(allow_null=True)
    cancelling_at = UnixTime(allow_null=True)
    cancelled_at = UnixTime(allow_null=True)
    request_counts = RequestCounts(source="*")
    usage = BatchUsage(source="*")
    metadata = serializers.DictField(child=serializers.CharField(), allow_null=True)
    inferenceflow = BatchExtension(source="*")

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

        It is validated and admitted afterwards: a refusal turns it `failed`, at no cost.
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
        """Cancel a batch, keeping what has been answered."""
        cancel_job(get_job(self.tenant, batch_id).pk)
        return _batch_response(get_job(self.tenant, batch_id))


class BatchRetryView(TenantView):
    @extend_schema("retryBatch", [IDEMPOTENCY_KEY], request=Terms, responses=BatchSerializer)
    def post(self, request: Request, batch_id: str) -> Response:
        """Create a batch of the lines that an ended one did not answer."""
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
