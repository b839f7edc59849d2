"""The parts of the OpenAPI document that all routes share: errors, tags and authentication."""

from typing import Any

from drf_spectacular import openapi
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.utils import OpenApiResponse
from rest_framework import serializers

from inferenceflow.api.authentication import ApiKeyAuthentication

_ERRORS = {"4XX": "The request was refused.", "5XX": "The server or the card processor failed."}
_TAGS = {
    **dict.fromkeys(
        ["chat", "completions", "embeddings", "rerank", "responses", "score"], "Single requests"
    ),
    **dict.fromkeys(["webhook_endpoints", "webhook_event_types"], "Webhooks"),
    "uploads": "Files",
}
_PATH_PARAMETERS = {
    "batch_id": "The batch's id, which starts with `batch_`.",
    "endpoint_id": "The webhook endpoint's id, which starts with `we_`.",
    "file_id": "The file's id, which starts with `file-`.",
    "model_id": "The model's name, which may hold `/`.",
    "response_id": "The response's id, which starts with `resp_`.",
    "top_up_id": "The top-up's id, which starts with `topup_`.",
    "upload_id": "The upload's id, which starts with `upload_`.",
}


class ErrorDetail(serializers.Serializer[Any]):
    message = serializers.CharField(help_text="The cause, and what to do about it.")
    type = serializers.CharField(help_text="The kind of error, as at OpenAI.")
    param = serializers.CharField(allow_null=True, help_text="The parameter at fault.")
    code = serializers.CharField(allow_null=True, help_text="The cause, for programs.")


class Error(serializers.Serializer[Any]):
    error = ErrorDetail(help_text="What went wrong.")


class AutoSchema(openapi.AutoSchema):
    def get_summary(self) -> str:
        return self._docstring()[0].removesuffix(".")

    def get_description(self) -> str:  # type: ignore[override]
        return self._docstring()[2].strip()

    def get_tags(self) -> list[str]:
        resource = self.path.split("/")[2]
        return [_TAGS.get(resource, resource.title())]

    def get_serializer_name(self, serializer: Any, direction: Any) -> str:
        # drf-spectacular appends "Request" to the name of each request body itself.
        return type(serializer).__name__.removesuffix("Request")

    def _docstring(self) -> tuple[str, str, str]:
        return super().get_description().partition("\n")

    def _resolve_path_parameters(self, variables: list[str]) -> list[dict[str, Any]]:
        found = super()._resolve_path_parameters(variables)  # type: ignore[no-untyped-call]
        return [each | {"description": _PATH_PARAMETERS.get(each["name"], "")} for each in found]

    def _get_response_bodies(self, direction: Any = "response") -> Any:
        errors = {
            status: self._get_response_for_code(  # type: ignore[no-untyped-call]
                OpenApiResponse(Error, description), status, direction=direction
            )
            for status, description in _ERRORS.items()
        }
        return super()._get_response_bodies(direction) | errors


class _ApiKeyScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = ApiKeyAuthentication
    name = "apiKey"

    def get_security_definition(self, auto_schema: openapi.AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer", "description": "A key: `sk-if-…`."}
