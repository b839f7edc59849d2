"""Views that wait. DRF checks the call in a thread, and the wait then runs on the event loop."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import sync_to_async
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from inferenceflow.api.base import TenantView


class Pending(HttpResponse):
    """What a handler returns to have its view wait. `on_hang_up` runs in a thread."""

    def __init__(
        self,
        wait: Callable[[], Awaitable[HttpResponseBase]],
        on_hang_up: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.wait, self.on_hang_up = wait, on_hang_up


class WaitingView(TenantView):
    """An async view, whose handlers are synchronous and may return `Pending`."""

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Any:
        view = super().as_view(**initkwargs)

        @functools.wraps(view)
        async def waiting_view(request: HttpRequest, **kwargs: Any) -> HttpResponseBase:
            # Shielded, since a request may be queued after its client has left.
            handling = asyncio.ensure_future(sync_to_async(view)(request, **kwargs))
            try:
                response = await asyncio.shield(handling)
                return await response.wait() if isinstance(response, Pending) else response
            except asyncio.CancelledError:
                if isinstance(response := await handling, Pending) and response.on_hang_up:
                    await sync_to_async(response.on_hang_up)()
                raise

        return waiting_view
