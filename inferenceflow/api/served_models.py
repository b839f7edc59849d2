from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import Rate
from inferenceflow.api.base import TenantView
from inferenceflow.api.fields import Constant, UnixTime
from inferenceflow.api.paging import list_of, list_response
from scheduling.catalog.chats import chat_settings
from scheduling.catalog.served_models import endpoints_of, get_model, offered_models
from scheduling.models import Job, ServedModel
from scheduling.policy.durations import format_duration
from scheduling.prompts.families import Thinking


class Tier(serializers.Serializer[Any]):
    completion_window = serializers.SerializerMethodField()
    input_micro_usd_per_million = serializers.IntegerField(source="input_rate")
    output_micro_usd_per_million = serializers.IntegerField(source="output_rate")

    def get_completion_window(self, rate: Rate) -> str:
        return format_duration(rate.window)


class Capabilities(serializers.Serializer[Any]):
    tool_choice = serializers.ListField(
        child=serializers.CharField(),
        help_text="Which of `none`, `auto`, `required` and a named `function` can be used.",
    )
    thinking = serializers.ChoiceField([each.value for each in Thinking])
    thinks_by_default = serializers.BooleanField()
    exact_input_tokens = serializers.BooleanField(
        help_text="False if quotes and holds use an upper bound. The bill is always exact."
    )


class ModelExtension(serializers.Serializer[ServedModel]):
    endpoints = serializers.SerializerMethodField()
    embedding_size = serializers.IntegerField(
        source="current_revision.embedding_size", allow_null=True
    )
    context_length = serializers.IntegerField(source="current_revision.context_length")
    default_output_limit = serializers.IntegerField()
    capabilities = serializers.SerializerMethodField()
    rates = serializers.SerializerMethodField()

    def get_endpoints(self, model: ServedModel) -> list[str]:
        return endpoints_of(model.current_revision)

    @extend_schema_field(Capabilities)
    def get_capabilities(self, model: ServedModel) -> Any:
        revision = model.current_revision
        settings = chat_settings(revision)
        traits = settings.traits
        choices = ["none", *(["auto"] if traits.chooses_tools else []), "required", "function"]
        return {
            "tool_choice": choices if Job.Endpoint.CHAT in endpoints_of(revision) else [],
            "thinking": traits.thinking.value,
            "thinks_by_default": settings.thinks_by_default,
            "exact_input_tokens": traits.has_exact_ids,
        }

    @extend_schema_field(Tier(many=True))
    def get_rates(self, model: ServedModel) -> Any:
        return Tier(Rate.objects.filter(model_name=model.name), many=True).data


class ModelSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="name")
    object = Constant("model")
    created = UnixTime(source="created_at")
    owned_by = Constant("inferenceflow")
    inferenceflow = ModelExtension(source="*")


class ModelsView(TenantView):
    @extend_schema("listModels", responses=list_of(ModelSerializer))
    def get(self, request: Request) -> Response:
        """List the served models, with their endpoints, capabilities and rates."""
        return list_response(ModelSerializer(offered_models(), many=True).data)


class ModelView(TenantView):
    @extend_schema("retrieveModel", responses=ModelSerializer)
    def get(self, request: Request, model_id: str) -> Response:
        """Get a served model."""
        return Response(ModelSerializer(get_model(model_id)).data)
