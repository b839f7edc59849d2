"""The `/v1/files` routes."""

from typing import Any

from django.conf import settings
from django.http import FileResponse, HttpRequest
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from inferenceflow.api.authentication import api_key_of
from inferenceflow.api.base import TenantView
from inferenceflow.api.bodies import BodyLimit, stated_size
from inferenceflow.api.fields import Constant, ExpiresAfter, OneOf, UnixTime, validated
from inferenceflow.api.paging import (
    LIMIT_HELP,
    ORDER_HELP,
    PageQuery,
    list_of,
    list_response,
    page_of,
)
from scheduling.files import store
from scheduling.models import StoredFile

# Allowance for an upload's multipart overhead: boundaries, headers and the other fields.
FORM_BYTES = 2**16
# OpenAI's SDKs write a form's nested fields with brackets. Error messages and other tools use dots.
_EXPIRY_FIELDS = {
    spelling.format(part): part
    for spelling in ("expires_after.{}", "expires_after[{}]")
    for part in ("anchor", "seconds")
}


class FileSerializer(serializers.Serializer[Any]):
    id = serializers.CharField(source="public_id", help_text="The file's id.")
    object = Constant("file")
    bytes = serializers.IntegerField(source="size_bytes", help_text="Its size, as stored.")
    created_at = UnixTime(help_text="When it was stored.")
    expires_at = UnixTime(allow_null=True, help_text="When it is deleted.")
    filename = serializers.CharField(
        help_text="The name that it was uploaded with, or a result file's."
    )
    purpose = serializers.ChoiceField(
        StoredFile.Purpose.values,
        help_text="The upload's own, or `batch_output` for a result file.",
    )
    status = Constant("processed")


class DeletedFile(serializers.Serializer[Any]):
    id = serializers.CharField(help_text="The file's id.")
    object = Constant("file")
    deleted = serializers.BooleanField(help_text="Always true.")


class FileQuery(PageQuery):
    limit = serializers.IntegerField(
        default=10_000, min_value=1, max_value=10_000, help_text=LIMIT_HELP
    )
    order = OneOf(["asc", "desc"], default="desc", help_text=ORDER_HELP)
    purpose = serializers.CharField(
        default="", allow_blank=True, help_text="Only the files with this purpose."
    )


class FormFile(serializers.FileField):
    """A file in a form. It may be empty: its batch then fails with `empty_file`, as at OpenAI."""

    default_error_messages = {"invalid": "Send it as a file, in a part that has a filename."}

    def __init__(self, help_text: str = "") -> None:
        super().__init__(allow_empty_file=True, help_text=help_text)


class NewFile(serializers.Serializer[Any]):
    file = FormFile()
    purpose = OneOf(StoredFile.UPLOAD_PURPOSES)
    expires_after = ExpiresAfter(default=None)

    def to_internal_value(self, data: Any) -> Any:
        fields = dict(data.items())
        # A form sends a field that was left blank as an empty string.
        if nested := {part: data[name] for name, part in _EXPIRY_FIELDS.items() if data.get(name)}:
            fields["expires_after"] = nested
        return super().to_internal_value(fields)


# The OpenAPI schema of `NewFile`, with the field names that the form uses.
_UPLOAD_FORM = {
    "type": "object",
    "properties": {
        "file": {
            "type": "string",
            "format": "binary",
            "description": "JSON lines, gzipped or not, or an image or a PDF.",
        },
        "purpose": {
            "type": "string",
            "enum": StoredFile.UPLOAD_PURPOSES,
            "description": "`batch` for lines; `vision` or `user_data` for an image or a PDF.",
        },
        "expires_after[anchor]": {
            "type": "string",
            "enum": ["created_at"],
            "description": "What the expiry counts from. Give both of its parts, or neither.",
        },
        "expires_after[seconds]": {
            "type": "integer",
            "minimum": ExpiresAfter.MIN_SECONDS,
            "maximum": ExpiresAfter.MAX_SECONDS,
            "examples": [ExpiresAfter.MAX_SECONDS],  # Or the reference page fills in 0.
            "description": "How long the file is kept, at most as long as the service keeps any.",
        },
    },
    "required": ["file", "purpose"],
}


class FilesView(TenantView):
    parser_classes = [MultiPartParser]

    @staticmethod
    def body_limit(request: HttpRequest) -> BodyLimit:
        limit, size = settings.MAX_FILE_BYTES, (stated_size(request) or 0) - FORM_BYTES
        if 0 < size <= limit:
            store.require_room(api_key_of(request).tenant, size)
        message = f"A file is at most {limit:,} bytes: split it into several batches."
        return BodyLimit(limit + FORM_BYTES, message, "file_too_large", "file")

    @extend_schema("listFiles", parameters=[FileQuery], responses=list_of(FileSerializer))
    def get(self, request: Request) -> Response:
        """List uploads and result files."""
        query = validated(FileQuery, request.query_params)
        files = store.files_of(self.tenant)
        if purpose := query.pop("purpose"):
            files = files.filter(purpose=purpose)
        page, has_more = page_of(files, self.tenant, **query)
        return list_response(FileSerializer(page, many=True).data, has_more=has_more)

    @extend_schema(
        "createFile", request={"multipart/form-data": _UPLOAD_FORM}, responses=FileSerializer
    )
    def post(self, request: Request) -> Response:
        """Upload a file with one JSON request on each line, or an image or a PDF for them to name.

        A line looks like this, and all lines name the same model:

            {"custom_id": "a", "body": {"model": "NAME", "messages": [...], "max_tokens": 64}}
        """
        upload = validated(NewFile, request.data)
        content = upload["file"]
        file = store.save_upload(
            self.tenant,
            content,
            filename=content.name,
            expires_after=upload["expires_after"],
            purpose=upload["purpose"],
        )
        return Response(FileSerializer(file).data)


class FileView(TenantView):
    @extend_schema("retrieveFile", responses=FileSerializer)
    def get(self, request: Request, file_id: str) -> Response:
        """Get a file's name, size and expiry."""
        return Response(FileSerializer(store.get_file(self.tenant, file_id)).data)

    @extend_schema("deleteFile", responses={200: DeletedFile})
    def delete(self, request: Request, file_id: str) -> Response:
        """Delete a file."""
        store.delete_file(self.tenant, file_id)
        return Response(DeletedFile({"id": file_id, "deleted": True}).data)


class FileContentView(TenantView):
    @extend_schema("downloadFile", responses={(200, "application/octet-stream"): bytes})
    def get(self, request: Request, file_id: str) -> FileResponse:
        """Download a file."""
        return download_response(store.get_file(self.tenant, file_id))


def download_response(file: StoredFile) -> FileResponse:
    # Never the type that the name suggests: a browser must not render a customer's upload.
    return FileResponse(
        store.open_file(file),
        as_attachment=True,
        filename=file.filename,
        content_type="application/octet-stream",
    )
