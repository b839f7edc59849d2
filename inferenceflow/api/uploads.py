"""The `/v1/uploads` routes."""

from typing import Any, cast

from django.http import HttpRequest
from django.urls import ResolverMatch
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.authentication import api_key_of
from inferenceflow.api.base import TenantView
from inferenceflow.api.bodies import BodyLimit, stated_size
from inferenceflow.api.fields import Constant, ExpiresAfter, OneOf, UnixTime, validated
from inferenceflow.api.files import FORM_BYTES, FileSerializer, FormFile
from scheduling.files import store, uploads
from scheduling.models import StoredFile, Upload


class UploadSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id", help_text="The upload's id.")
    object = Constant("upload")
    bytes = serializers.IntegerField(source="size_bytes", help_text="The size that was stated.")
    created_at = UnixTime(help_text="When it was started.")
    expires_at = UnixTime(help_text="When its parts are deleted, unless it is completed first.")
    filename = serializers.CharField(help_text="The file's name.")
    purpose = serializers.ChoiceField(StoredFile.UPLOAD_PURPOSES, help_text="The file's purpose.")
    status = serializers.ChoiceField(Upload.Status.values, help_text="Only `pending` takes parts.")
    file = FileSerializer(allow_null=True, help_text="The file, once the upload is completed.")


class UploadPart(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id", help_text="The part's id.")
    object = Constant("upload.part")
    created_at = UnixTime(help_text="When it was stored.")
    upload_id = serializers.CharField(source="part_of.public_id", help_text="Its upload's id.")


class NewUpload(serializers.Serializer[Any]):
    bytes = serializers.IntegerField(min_value=0, help_text="The size of the whole file.")
    filename = serializers.CharField(allow_blank=True, trim_whitespace=False, help_text="Its name.")
    mime_type = serializers.CharField(default="", allow_blank=True, help_text="Ignored.")
    purpose = OneOf(StoredFile.UPLOAD_PURPOSES, help_text="`batch` for a file of requests.")
    expires_after = ExpiresAfter(default=None, allow_null=True, help_text="When it is deleted.")


class NewPart(serializers.Serializer[Any]):
    data = FormFile("The part's bytes.")  # type: ignore[assignment]


class UploadCompletion(serializers.Serializer[Any]):
    part_ids = serializers.ListField(
        child=serializers.CharField(),
        max_length=uploads.MAX_PARTS,
        help_text="The parts, in order.",
    )
    md5 = serializers.CharField(
        default="", allow_blank=True, allow_null=True, help_text="Of the file, in hex or base64."
    )


class UploadsView(TenantView):
    @extend_schema("createUpload", request=NewUpload, responses=UploadSerializer)
    def post(self, request: Request) -> Response:
        """Start a file that is sent in parts."""
        body = validated(NewUpload, request.data)
        upload = uploads.create_upload(
            self.tenant,
            filename=body["filename"],
            size_bytes=body["bytes"],
            purpose=body["purpose"],
            expires_after=body["expires_after"],
        )
        return Response(UploadSerializer(upload).data)


class UploadPartsView(TenantView):
    parser_classes = [MultiPartParser]

    @staticmethod
    def body_limit(request: HttpRequest) -> BodyLimit:
        tenant, route = api_key_of(request).tenant, cast(ResolverMatch, request.resolver_match)
        uploads.require_pending(uploads.get_upload(tenant, route.kwargs["upload_id"]))
        limit, size = uploads.MAX_PART_BYTES, (stated_size(request) or 0) - FORM_BYTES
        if 0 < size <= limit:
            store.require_room(tenant, size, param="data")
        return BodyLimit(limit + FORM_BYTES, uploads.PART_TOO_LARGE, "part_too_large", "data")

    @extend_schema("addUploadPart", request=NewPart, responses=UploadPart)
    def post(self, request: Request, upload_id: str) -> Response:
        """Add a part of up to 64 MiB. Parts may be sent in any order, and several at once."""
        upload = uploads.get_upload(self.tenant, upload_id)
        part = uploads.add_part(upload, validated(NewPart, request.data)["data"])
        return Response(UploadPart(part).data)


class UploadCompleteView(TenantView):
    copies_file = True  # So it runs beside the other large transfers: see `web.threads`.

    @extend_schema("completeUpload", request=UploadCompletion, responses=UploadSerializer)
    def post(self, request: Request, upload_id: str) -> Response:
        """Join the parts, in the order given, into a file."""
        upload = uploads.get_upload(self.tenant, upload_id)
        body = validated(UploadCompletion, request.data)
        upload = uploads.complete_upload(upload, body["part_ids"], md5=body["md5"] or "")
        return Response(UploadSerializer(upload).data)


class UploadCancelView(TenantView):
    @extend_schema("cancelUpload", request=None, responses=UploadSerializer)
    def post(self, request: Request, upload_id: str) -> Response:
        """Cancel an upload, and delete its parts."""
        upload = uploads.cancel_upload(uploads.get_upload(self.tenant, upload_id))
        return Response(UploadSerializer(upload).data)
