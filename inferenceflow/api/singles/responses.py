"""The `/v1/responses/{id}` routes, and the stream of a background response."""

from collections.abc import AsyncIterator
from typing import Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.errors import DomainError, NotFoundError
from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, validated
from inferenceflow.api.singles import events, objects
from inferenceflow.api.singles.pending import Pending, WaitingView
from scheduling.models import SingleRequest
from scheduling.singles import stopping
from scheduling.singles.calls import LONGEST_WAIT
from scheduling.singles.reading import get_response
from scheduling.singles.waiting import wait_for_end

OBJECT_OR_EVENTS = {
    (200, "application/json"): OpenApiTypes.OBJECT,
    (200, events.CONTENT_TYPE): OpenApiTypes.OBJECT,  # Tools hold each event to it.
}


class ResponseQuery(serializers.Serializer[Any]):
    stream = serializers.BooleanField(default=False, help_text="Reply with its events.")
    starting_after = serializers.IntegerField(default=-1, help_text="An event's sequence_number.")


class DeletedResponse(serializers.Serializer[Any]):
    id = serializers.CharField(help_text="The response's id.")
    object = Constant("response")
    deleted = serializers.BooleanField(help_text="Always true.")


class ResponseView(WaitingView):
    @extend_schema("retrieveResponse", [ResponseQuery], responses=OBJECT_OR_EVENTS)
    def get(self, request: Request, response_id: str) -> HttpResponseBase:
        """Get a response, or stream its events."""
        single = get_response(self.tenant, response_id)
        query = validated(ResponseQuery, request.query_params) if request.query_params else {}
        if query.get("stream"):
            return stream_of(request, single, after=query["starting_after"])
        return objects.json_response(objects.current_response(single))

    @extend_schema("deleteResponse", responses={200: DeletedResponse})
    def delete(self, request: Request, response_id: str) -> Response:
        """Delete a response. One that has not ended is cancelled first."""
        stopping.delete(get_response(self.tenant, response_id))
        return Response(DeletedResponse({"id": response_id, "deleted": True}).data)


class ResponseCancelView(TenantView):
    @extend_schema("cancelResponse", request=None, responses=OpenApiTypes.OBJECT)
    def post(self, request: Request, response_id: str) -> HttpResponse:
        """Cancel a background response. One that has ended stays as it is."""
        single = get_response(self.tenant, response_id)
        if single.job.is_waited_for:
            message = "Only a background response can be cancelled."
            raise DomainError(message, code="response_not_cancellable")
        stopping.cancel(single)
        cancelled = get_response(self.tenant, response_id)
        return objects.json_response(objects.current_response(cancelled))


def stream_of(request: Request, single: SingleRequest, *, after: int = -1) -> HttpResponseBase:
    """The response's events: the first at once, the rest at its end. Hanging up cancels nothing."""
    parts = _stream_parts(single, after)
    if isinstance(request._request, ASGIRequest):
        return StreamingHttpResponse(
            parts, events.CONTENT_TYPE, headers={"X-Accel-Buffering": "no"}
        )

    async def all_at_once() -> HttpResponse:  # WSGI cannot send from an async iterator.
        return HttpResponse([part async for part in parts], events.CONTENT_TYPE)

    return Pending(all_at_once)


async def _stream_parts(single: SingleRequest, after: int) -> AsyncIterator[bytes]:
    opening = events.opening_events(objects.response_object(single, "queued"))
    yield events.response_stream(opening, after=after)
    if await wait_for_end(single, LONGEST_WAIT.total_seconds()):
        ended = await sync_to_async(_ended_response)(single)
        closing = events.closing_events(objects.response_object(single, "in_progress"), ended)
        yield events.response_stream(closing, first=len(opening), after=after)


def _ended_response(single: SingleRequest) -> objects.Object:
    try:
        return objects.current_response(get_response(single.tenant, single.public_id))
    except NotFoundError:  # It was deleted meanwhile.
        return objects.response_object(single, "cancelled")
