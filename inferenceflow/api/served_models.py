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
    completion_window = serializers.SerializerMethodField(
        help_text="The shortest window that gets these rates."
    )
    input_micro_usd_per_million = serializers.IntegerField(
        source="input_rate", help_text="The price of a million input tokens."
    )
    output_micro_usd_per_million = serializers.IntegerField(
        source="output_rate", help_text="The price of a million output tokens."
    )

    def get_completion_window(self, rate: Rate) -> str:
        return format_duration(rate.window)


class Capabilities(serializers.Serializer[Any]):
    tool_choice = serializers.ListField(
        child=serializers.CharField(),
        help_text="Which of `none`, `auto`, `required` and a named `function` can be used.",
    )
    thinking = serializers.ChoiceField(
        [each.value for each in Thinking],
        help_text="Whether the model thinks before it answers, and whether a request can choose.",
    )
    thinks_by_default = serializers.BooleanField(
        help_text="Whether a request that does not say gets thinking."
    )
    exact_input_tokens = serializers.BooleanField(
        help_text="False if quotes and holds use an upper bound. The bill is always exact."
    )
    images = serializers.BooleanField(help_text="Whether it can see images and PDFs.")
    exact_image_tokens = serializers.BooleanField(
        help_text="The same as `exact_input_tokens`, for requests with images."
    )


class ModelExtension(serializers.Serializer[ServedModel]):
    endpoints = serializers.SerializerMethodField(
        help_text="The endpoints that its batches may use."
    )
    embedding_size = serializers.IntegerField(
        source="current_revision.embedding_size",
        allow_null=True,
        help_text="The dimensions of its vectors; null unless it gives embeddings.",
    )
    context_length = serializers.IntegerField(
        source="current_revision.context_length",
        help_text="The most tokens of input and output in one request.",
    )
    default_output_limit = serializers.IntegerField(
        help_text="The output limit of a request that sets none."
    )
    capabilities = serializers.SerializerMethodField(help_text="What its chats can do.")
    rates = serializers.SerializerMethodField(
        help_text="Its tiers. A batch takes the longest that does not exceed its window, else the "
        "shortest, and keeps those rates."
    )

    def get_endpoints(self, model: ServedModel) -> list[str]:
        return endpoints_of(model.current_revision)

    @extend_schema_field(Capabilities)
    def get_capabilities(self, model: ServedModel) -> Any:
        revision = model.current_revision
        settings = chat_settings(revision, model)
        traits, vision = settings.traits, revision.vision
        choices = ["none", *(["auto"] if traits.chooses_tools else []), "required", "function"]
        return {
            "tool_choice": choices if Job.Endpoint.CHAT in endpoints_of(revision) else [],
            "thinking": traits.thinking.value,
            "thinks_by_default": settings.thinks_by_default,
            "exact_input_tokens": traits.has_exact_ids,
            "images": vision is not None,
            "exact_image_tokens": bool(vision and vision.is_exact and traits.has_exact_ids),
        }

    @extend_schema_field(Tier(many=True))
    def get_rates(self, model: ServedModel) -> Any:
        return Tier(Rate.objects.filter(model_name=model.name), many=True).data


class ModelSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="name", help_text="The name that a line gives as `model`.")
    object = Constant("model")
    created = UnixTime(source="created_at", help_text="When it was registered.")
    owned_by = Constant("inferenceflow")
    inferenceflow = ModelExtension(
        source="*", help_text="What InferenceFlow adds to OpenAI's model: its limits and rates."
    )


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
