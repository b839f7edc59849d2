"""The real routes, and async views that wait until a test lets them go."""

import asyncio
import threading

from asgiref.sync import sync_to_async
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import include, path
from django.views.decorators.csrf import csrf_exempt

from billing.errors import InsufficientCreditError
from billing.models import Tenant
from inferenceflow import urls
from inferenceflow.api.authentication import api_key_of

waiting, cancelled, may_answer = [], [], threading.Event()
blocks_made = []


@csrf_exempt
async def wait(request):
    tenants = await sync_to_async(Tenant.objects.count)()
    waiting.append(request)
    try:
        while not may_answer.is_set():
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        cancelled.append(await sync_to_async(Tenant.objects.count)())
        raise
    name = api_key_of(request).tenant.name
    return JsonResponse({"tenant": name, "tenants": tenants, "body": request.body.decode()})


async def fail(request):
    raise InsufficientCreditError("Top up.") if "refuse" in request.GET else RuntimeError("secret")


def endless(request):
    def blocks():
        while True:
            blocks_made.append(1)
            yield b"x" * 2**16

    return StreamingHttpResponse(blocks())


def large(request):
    response = HttpResponse(b"0123456789" * 100_000, status=201, content_type="text/csv")
    response.set_cookie("kept", "yes")
    return response


_VIEWS = [path(view.__name__, view) for view in (wait, fail, endless, large)]
urlpatterns = [*urls.urlpatterns, path("v1/", include((_VIEWS, "api"), namespace="more"))]
handler400, handler404, handler500 = urls.handler400, urls.handler404, urls.handler500
