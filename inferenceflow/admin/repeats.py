"""Makes a form that is sent twice, by a double click or a reload, act once.

A browser shows only the reply to its last request, so a repeat must also get the first one's reply.
"""

import functools
import json
import secrets
from collections.abc import Callable
from datetime import timedelta
from time import sleep
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.crypto import salted_hmac

from inferenceflow.models import SentForm
from scheduling.locks import try_task_lock

_REMEMBERED_FOR = timedelta(days=1)
_POLL_SECONDS = 0.05

View = Callable[..., HttpResponse]


def form_digest(request: HttpRequest, purpose: str) -> bytes:
    """32 unpredictable bytes for one purpose, which only a repeat of the same form gets again.

    Django masks the CSRF token anew for each page, so the token tells two equal forms apart.
    """
    token = request.POST.get("csrfmiddlewaretoken") or secrets.token_hex()
    form = json.dumps([token, request.user.pk, request.path, sorted(request.POST.lists())])
    return salted_hmac(f"{__name__}:{purpose}", form, algorithm="sha256").digest()


def acts_once(view: View) -> View:
    """Make a repeat wait for the first request, then get its redirect and its messages.

    A reply that is a page is not kept: the view runs again, and must have changed nothing, or
    recognise the repeat itself.
    """

    @functools.wraps(view)
    def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method != "POST" or not request.user.is_staff:
            return view(request, *args, **kwargs)
        fingerprint = form_digest(request, "fingerprint").hex()
        while True:
            with try_task_lock(fingerprint) as acquired:
                if acquired:
                    return _reply(request, fingerprint, lambda: view(request, *args, **kwargs))
            sleep(_POLL_SECONDS)

    return guarded


def _reply(request: HttpRequest, fingerprint: str, act: Callable[[], HttpResponse]) -> HttpResponse:
    sent = SentForm.objects.filter(pk=fingerprint).first()
    response = HttpResponseRedirect(sent.location) if sent else act()
    if not isinstance(response, HttpResponseRedirect):
        return response
    pending = list(messages.get_messages(request))  # Reading them removes them.
    if sent is None:
        SentForm.objects.filter(sent_at__lt=timezone.now() - _REMEMBERED_FOR).delete()
        sent = SentForm.objects.create(pk=fingerprint, location=response.url, messages=pending)
    for message in sent.messages:
        messages.add_message(request, message.level, message.message)
    return response
