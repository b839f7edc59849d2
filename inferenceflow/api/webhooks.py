"""The `/v1/webhook_endpoints` routes."""

from typing import Any

from drf_spectacular.utils import OpenApiExample, extend_schema, extend_schema_serializer
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, OneOf, UnixTime, validated
from inferenceflow.api.paging import PageQuery, list_of, list_response, page_of
from inferenceflow.webhooks import endpoints
from inferenceflow.webhooks.endpoints import EVENT_TYPES, get_endpoint
from inferenceflow.webhooks.models import WebhookEndpoint


class EndpointExtension(serializers.Serializer[WebhookEndpoint]):
    disabled_at = UnixTime(
        allow_null=True,
        help_text="When the receiver answered 410. Update the `url` to enable it again.",
    )
    last_error = serializers.SerializerMethodField(help_text="Why the last call failed.")

    def get_last_error(self, endpoint: WebhookEndpoint) -> str | None:
        return endpoint.last_error or None


class EndpointSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id", help_text="The endpoint's id.")
    object = Constant("webhook_endpoint")
    name = serializers.CharField(help_text="Your label for it.")
    url = serializers.CharField(help_text="Where its events are posted.")
    event_types = serializers.ListField(
        child=serializers.CharField(), help_text="The events that it is sent."
    )
    signing_secret_hint = serializers.SerializerMethodField(help_text="The end of its secret.")
    created_at = UnixTime(help_text="When it was created.")
    updated_at = UnixTime(help_text="When it was last changed.")
    inferenceflow = EndpointExtension(
        source="*", help_text="What InferenceFlow adds to OpenAI's endpoint."
    )

    def get_signing_secret_hint(self, endpoint: WebhookEndpoint) -> str:
        return f"whsec_...{endpoint.secret[-4:]}"


class EndpointWithSecret(EndpointSerializer):
    signing_secret = serializers.CharField(
        source="secret",
        help_text="Verifies each call, as Standard Webhooks specifies. It is not shown again.",
    )


_EXAMPLE = {"name": "nightly", "url": "https://example.com/hook", "event_types": EVENT_TYPES}


@extend_schema_serializer(examples=[OpenApiExample("Every event", _EXAMPLE)])
class EndpointRequest(serializers.Serializer[Any]):
    name = serializers.CharField(max_length=256, help_text="Your label for it.")
    url = serializers.CharField(
        max_length=2048,
        help_text="Where to post events. A private address needs the operator's permission.",
    )
    event_types = serializers.ListField(
        child=OneOf(EVENT_TYPES), min_length=1, max_length=100, help_text="The events to send it."
    )

    def validate_event_types(self, event_types: list[str]) -> list[str]:
        return list(dict.fromkeys(event_types))


@extend_schema_serializer(examples=[OpenApiExample("Rename", {"name": "weekly"})])
class EndpointChanges(EndpointRequest):
    """Changes to an endpoint. Fields that are left out keep their values."""

    def get_fields(self) -> dict[str, serializers.Field[Any, Any, Any, Any]]:
        fields = super().get_fields()
        for field in fields.values():
            field.required = False
        return fields


class RotationRequest(serializers.Serializer[Any]):
    keep_old_secret_active_for_24_hours = serializers.BooleanField(
        default=False,
        source="keep_old",
        help_text="If true, calls carry both signatures for a day.",
    )


class SampleRequest(serializers.Serializer[Any]):
    event_type = OneOf(EVENT_TYPES, help_text="The event to send, about the batch `batch_test`.")


class SampleResult(serializers.Serializer[Any]):
    object = Constant("webhook_endpoint.test")
    webhook_endpoint_id = serializers.CharField(help_text="The endpoint's id.")
    event_type = serializers.CharField(help_text="The event that was sent.")
    status_code = serializers.IntegerField(help_text="The status that the receiver returned.")
    success = serializers.BooleanField(
        help_text="True: the receiver answered, with whatever status."
    )


class DeletedEndpoint(serializers.Serializer[Any]):
    id = serializers.CharField(help_text="The endpoint's id.")
    object = Constant("webhook_endpoint.deleted")
    deleted = serializers.BooleanField(help_text="Always true.")


class EventTypeList(serializers.Serializer[Any]):
    object = Constant("list")
    data = serializers.ListField(  # type: ignore[assignment]
        child=serializers.CharField(), help_text="The events' names."
    )


class EventTypesView(TenantView):
    @extend_schema("listWebhookEventTypes", responses=EventTypeList)
    def get(self, request: Request) -> Response:
        """List the events that an endpoint can be sent."""
        return Response({"object": "list", "data": EVENT_TYPES})


class EndpointsView(TenantView):
    @extend_schema(
        "listWebhookEndpoints", parameters=[PageQuery], responses=list_of(EndpointSerializer)
    )
    def get(self, request: Request) -> Response:
        """List webhook endpoints."""
        query = validated(PageQuery, request.query_params)
        page, has_more = page_of(endpoints.endpoints_of(self.tenant), self.tenant, **query)
        return list_response(EndpointSerializer(page, many=True).data, has_more=has_more)

    @extend_schema("createWebhookEndpoint", request=EndpointRequest, responses=EndpointWithSecret)
    def post(self, request: Request) -> Response:
        """Create a webhook endpoint, and show its secret once."""
        fields = validated(EndpointRequest, request.data)
        return Response(EndpointWithSecret(endpoints.create_endpoint(self.tenant, **fields)).data)


class EndpointView(TenantView):
    @extend_schema("retrieveWebhookEndpoint", responses=EndpointSerializer)
    def get(self, request: Request, endpoint_id: str) -> Response:
        """Get a webhook endpoint."""
        return Response(EndpointSerializer(get_endpoint(self.tenant, endpoint_id)).data)

    @extend_schema("updateWebhookEndpoint", request=EndpointChanges, responses=EndpointSerializer)
    def post(self, request: Request, endpoint_id: str) -> Response:
        """Change a webhook endpoint."""
        endpoint = get_endpoint(self.tenant, endpoint_id)
        changes = validated(EndpointChanges, request.data)
        endpoints.update_endpoint(endpoint, **changes)
        return Response(EndpointSerializer(endpoint).data)

    @extend_schema("deleteWebhookEndpoint", responses={200: DeletedEndpoint})
    def delete(self, request: Request, endpoint_id: str) -> Response:
        """Delete a webhook endpoint."""
        endpoints.delete_endpoint(get_endpoint(self.tenant, endpoint_id))
        return Response(DeletedEndpoint({"id": endpoint_id, "deleted": True}).data)


class RotateSecretView(TenantView):
    @extend_schema("rotateWebhookSecret", request=RotationRequest, responses=EndpointWithSecret)
    def post(self, request: Request, endpoint_id: str) -> Response:
        """Replace an endpoint's secret."""
        endpoint = get_endpoint(self.tenant, endpoint_id)
        endpoints.rotate_secret(endpoint, **validated(RotationRequest, request.data))
        return Response(EndpointWithSecret(endpoint).data)


class SampleView(TenantView):
    @extend_schema("testWebhookEndpoint", request=SampleRequest, responses=SampleResult)
    def post(self, request: Request, endpoint_id: str) -> Response:
        """Send an endpoint a sample event."""
        endpoint = get_endpoint(self.tenant, endpoint_id)
        event_type = validated(SampleRequest, request.data)["event_type"]
        result = {
            "webhook_endpoint_id": endpoint_id,
            "event_type": event_type,
            "status_code": endpoints.send_sample(endpoint, event_type),
            "success": True,
        }
        return Response(SampleResult(result).data)
