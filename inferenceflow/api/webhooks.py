from typing import Any

from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, OneOf, UnixTime, validated
from inferenceflow.api.paging import PageQuery, list_response, page_of
from inferenceflow.webhooks import endpoints
from inferenceflow.webhooks.endpoints import EVENT_TYPES, get_endpoint
from inferenceflow.webhooks.models import WebhookEndpoint


class EndpointExtension(serializers.Serializer[WebhookEndpoint]):
    disabled_at = UnixTime(allow_null=True)
    last_error = serializers.SerializerMethodField()

    def get_last_error(self, endpoint: WebhookEndpoint) -> str | None:
        return endpoint.last_error or None


class EndpointSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id")
    object = Constant("webhook_endpoint")
    name = serializers.CharField()
    url = serializers.CharField()
    event_types = serializers.ListField(child=serializers.CharField())
    signing_secret_hint = serializers.SerializerMethodField()
    created_at = UnixTime()
    updated_at = UnixTime()
    inferenceflow = EndpointExtension(source="*")

    def get_signing_secret_hint(self, endpoint: WebhookEndpoint) -> str:
        return f"whsec_...{endpoint.secret[-4:]}"


class EndpointWithSecret(EndpointSerializer):
    signing_secret = serializers.CharField(source="secret")


class EndpointRequest(serializers.Serializer[Any]):
    name = serializers.CharField(max_length=256)
    url = serializers.CharField(max_length=2048)
    event_types = serializers.ListField(child=OneOf(EVENT_TYPES), min_length=1, max_length=100)

    def validate_event_types(self, event_types: list[str]) -> list[str]:
        return list(dict.fromkeys(event_types))


class RotationRequest(serializers.Serializer[Any]):
    keep_old_secret_active_for_24_hours = serializers.BooleanField(default=False, source="keep_old")


class SampleRequest(serializers.Serializer[Any]):
    event_type = OneOf(EVENT_TYPES)


class EventTypesView(TenantView):
    def get(self, request: Request) -> Response:
        return Response({"object": "list", "data": EVENT_TYPES})


class EndpointsView(TenantView):
    def get(self, request: Request) -> Response:
        query = validated(PageQuery, request.query_params)
        page, has_more = page_of(endpoints.endpoints_of(self.tenant), self.tenant, **query)
        return list_response(EndpointSerializer(page, many=True).data, has_more=has_more)

    def post(self, request: Request) -> Response:
        fields = validated(EndpointRequest, request.data)
        return Response(EndpointWithSecret(endpoints.create_endpoint(self.tenant, **fields)).data)


class EndpointView(TenantView):
    def get(self, request: Request, endpoint_id: str) -> Response:
        return Response(EndpointSerializer(get_endpoint(self.tenant, endpoint_id)).data)

    def post(self, request: Request, endpoint_id: str) -> Response:
        endpoint = get_endpoint(self.tenant, endpoint_id)
        changes = validated(EndpointRequest, request.data, partial=True)
        endpoints.update_endpoint(endpoint, **changes)
        return Response(EndpointSerializer(endpoint).data)

    def delete(self, request: Request, endpoint_id: str) -> Response:
        endpoints.delete_endpoint(get_endpoint(self.tenant, endpoint_id))
        return Response({"id": endpoint_id, "object": "webhook_endpoint.deleted", "deleted": True})


class RotateSecretView(TenantView):
    def post(self, request: Request, endpoint_id: str) -> Response:
        endpoint = get_endpoint(self.tenant, endpoint_id)
        endpoints.rotate_secret(endpoint, **validated(RotationRequest, request.data))
        return Response(EndpointWithSecret(endpoint).data)


class SampleView(TenantView):
    def post(self, request: Request, endpoint_id: str) -> Response:
        endpoint = get_endpoint(self.tenant, endpoint_id)
        event_type = validated(SampleRequest, request.data)["event_type"]
        return Response(
            {
                "object": "webhook_endpoint.test",
                "webhook_endpoint_id": endpoint_id,
                "event_type": event_type,
                "status_code": endpoints.send_sample(endpoint, event_type),
                "success": True,
            }
        )
