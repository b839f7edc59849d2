"""The routes that take a single request."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request

from inferenceflow.api.bodies import BodyLimit
from inferenceflow.api.singles import events, objects, responses, schemas
from inferenceflow.api.singles.parsing import CallRequest, Format, LineBodyParser, parse_call
from inferenceflow.api.singles.pending import Pending, WaitingView
from inferenceflow.api.submissions import MAX_IDEMPOTENCY_KEY
from scheduling.models import Job, SingleRequest
from scheduling.singles import reading, retries, stopping
from scheduling.singles.calls import LONGEST_WAIT, Call
from scheduling.singles.submission import submit
from scheduling.singles.waiting import wait_for_end

F = TypeVar("F", bound=Callable[..., Any])

_IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key",
    {"type": "string", "maxLength": MAX_IDEMPOTENCY_KEY},
    OpenApiParameter.HEADER,
    description="The same key and body give the same answer, which is charged once.",
)


def _schema(
    operation_id: str, request: type[CallRequest], reply: Any = responses.OBJECT_OR_EVENTS
) -> Callable[[F], F]:
    return extend_schema(operation_id, [_IDEMPOTENCY_KEY], request=request, responses=reply)


class _CallView(WaitingView):
    parser_classes = [LineBodyParser]

    @staticmethod
    def body_limit(request: HttpRequest) -> BodyLimit:
        limit = settings.MAX_LINE_BYTES
        advice = "Upload a large image or PDF to /v1/files, and give its `file_id`."
        return BodyLimit(limit, f"A request's body is at most {limit:,} bytes. {advice}")

    def take(self, request: Request, endpoint: str) -> HttpResponseBase:
        call, form = parse_call(request, self.api_key, endpoint)
        single = submit(call)
        if not call.background:
            hang_up = partial(stopping.hang_up, call, single)
            return Pending(partial(_wait_and_reply, call, form, single), hang_up)
        if form.stream:
            return responses.stream_of(request, single)
        if single.calls > 1:
            return objects.json_response(objects.current_response(single))
        return objects.json_response(objects.response_object(single, "queued"))


class ChatCompletionsView(_CallView):
    @_schema("createChatCompletion", schemas.ChatCallRequest)
    def post(self, request: Request) -> HttpResponseBase:
        """Answer one chat, while the call waits."""
        return self.take(request, Job.Endpoint.CHAT)


class CompletionsView(_CallView):
    @_schema("createCompletion", schemas.CompletionCallRequest)
    def post(self, request: Request) -> HttpResponseBase:
        """Continue a text, while the call waits."""
        return self.take(request, Job.Endpoint.COMPLETIONS)


class EmbeddingsView(_CallView):
    @_schema("createEmbedding", schemas.EmbeddingCallRequest, OpenApiTypes.OBJECT)
    def post(self, request: Request) -> HttpResponseBase:
        """Embed some texts, while the call waits."""
        return self.take(request, Job.Endpoint.EMBEDDINGS)


class RerankView(_CallView):
    @_schema("createRerank", schemas.RerankCallRequest, OpenApiTypes.OBJECT)
    def post(self, request: Request) -> HttpResponseBase:
        """Rank `documents` by their relevance to a `query`, while the call waits."""
        return self.take(request, Job.Endpoint.RERANK)


class ScoreView(_CallView):
    @_schema("createScore", schemas.ScoreCallRequest, OpenApiTypes.OBJECT)
    def post(self, request: Request) -> HttpResponseBase:
        """Score pairs of `queries` and `documents`, while the call waits."""
        return self.take(request, Job.Endpoint.SCORE)


class ResponsesView(_CallView):
    @_schema("createResponse", schemas.CreateResponseRequest)
    def post(self, request: Request) -> HttpResponseBase:
        """Create a response, while the call waits or in the background."""
        return self.take(request, Job.Endpoint.RESPONSES)


async def _wait_and_reply(call: Call, form: Format, single: SingleRequest) -> HttpResponse:
    seconds_left = (single.created_at + LONGEST_WAIT - timezone.now()).total_seconds()
    if not await wait_for_end(single, seconds_left):
        await sync_to_async(stopping.expire)(single)
    response = await sync_to_async(_reply)(call, form, single)
    response["x-request-id"] = single.public_id
    return response


def _reply(call: Call, form: Format, single: SingleRequest) -> HttpResponse:
    outcome = reading.take_outcome(single)
    if outcome is None or outcome.error_code:
        response = objects.error_response(outcome)
        if response.status_code != 400:
            retries.note_unanswered(call)
        return response
    answer = objects.answer_of(call, single, outcome)
    if not form.stream:
        return objects.json_response(answer)
    if call.endpoint == Job.Endpoint.RESPONSES:
        running = objects.response_object(single, "in_progress")
        listed = events.opening_events(running) + events.closing_events(running, answer)
        return HttpResponse(events.response_stream(listed), events.CONTENT_TYPE)
    stream = events.completion_stream(answer, include_usage=form.include_usage)
    return HttpResponse(stream, events.CONTENT_TYPE)
