"""A request's image, or its PDF's first page, scaled down to stand beside the answer."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asgiref.sync import sync_to_async
from django.db import connection
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.templatetags.static import static
from django.utils.cache import patch_cache_control

from billing.errors import NotFoundError
from inferenceflow.console import prompts
from inferenceflow.console.access import CustomerRequest, customer_page
from scheduling.files import store
from scheduling.intake.errors import LineError
from scheduling.jobs.queries import get_job
from scheduling.media.previews import preview, sources_of

_SMALL_PIXELS, _LARGE_PIXELS = 320, 1600  # Of the longer side.
_CACHE_SECONDS = 3600
# Decoding may take seconds, so it has threads of its own, and holds up no other page or call.
_THREADS = ThreadPoolExecutor(2, "preview")


async def image(request: HttpRequest, **kwargs: Any) -> HttpResponseBase:
    return await sync_to_async(_in_thread, thread_sensitive=False, executor=_THREADS)(
        request, kwargs
    )


def _in_thread(request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
    with contextlib.closing(connection):  # These threads are seldom used, so they keep none.
        response = _image(request, **kwargs)
    if response.status_code == 200:  # Unlike a page, it never changes.
        del response["Cache-Control"], response["Expires"]
        patch_cache_control(response, private=True, max_age=_CACHE_SECONDS)
    return response


@customer_page("GET")
def _image(request: CustomerRequest, batch_id: str, line: int, index: int) -> HttpResponse:
    tenant = request.customer.tenant
    job = get_job(tenant, batch_id)
    store.get_file(tenant, job.input_file.public_id)  # It may have expired.
    side = _LARGE_PIXELS if "large" in request.GET else _SMALL_PIXELS
    with contextlib.suppress(NotFoundError, LineError):
        body = prompts.request_of(job, line).get("body")
        for source in sources_of(body)[index : index + 1] if isinstance(body, dict) else []:
            page = preview(tenant, source, longest_side=side)
            return HttpResponse(page.content, page.media_type)
    return redirect(static("console/no-preview.svg"))
