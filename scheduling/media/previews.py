"""Small copies of a request's images, to show beside its answer.

They are made from the input, since a job's decoded images are deleted when it ends.
"""

from typing import Any

from billing.errors import NotFoundError
from billing.models import Tenant
from scheduling.media import sandbox
from scheduling.media.protocol import Page, Task
from scheduling.media.reading import content_of, limits_for, uploaded_files
from scheduling.prompts.attachments import Source, find_sources
from scheduling.prompts.errors import RequestError
from scheduling.prompts.vision import Bounded


def sources_of(body: dict[str, Any]) -> list[Source]:
    """The images and PDFs of a line's body, in order. None, if they are malformed."""
    try:
        return find_sources(body)
    except RequestError:
        return []


def preview(tenant: Tenant, source: Source, *, longest_side: int = 512) -> Page:
    """The image, or a PDF's first page, as a JPEG or a PNG. Raises NotFoundError with the cause.

    A `Source` with only a `file_id` names an upload, which must be the tenant's.
    """
    try:
        task = Task(
            content=content_of(source, uploaded_files(tenant, [source]).get(source.file_id)),
            is_base64=not source.file_id,
            vision=Bounded(longest_side=longest_side, count=0),
            limits=limits_for(context=0),
            first_only=True,
        )
        return sandbox.decode(task)[0]
    except RequestError as error:
        raise NotFoundError(str(error), code=error.code) from None
