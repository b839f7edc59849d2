"""The admin's pages as an operator reads and uses them, and rows to show on them."""

import html
import re
from datetime import timedelta

from django.urls import reverse
from django.utils import timezone
from django.utils.html import strip_tags

from providers.models import Instance
from scheduling.models import Prediction, WorkerSample


def url(page, model, *args):
    return reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_{page}", args=args)


def panel(page, name):
    """The words of one section, or None if the page has none of that id."""
    found = re.search(rf'<section [^>]*id="{name}".*?</section>', page.text, re.DOTALL)
    return found and " ".join(html.unescape(strip_tags(found[0].replace("><", "> <"))).split())


def hidden_fields(text):
    return dict(re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', text))


def press(browser, page, label):
    """Sends the form whose button has this label, and follows where it leads."""
    forms = re.findall(r"<form .*?</form>", page.text, re.DOTALL)
    (form,) = [form for form in forms if re.search(rf">\s*{label}\s*</button>", form)]
    action = re.match(r'<form [^>]*action="([^"]*)"', form)
    address = action[1] if action else page.request["PATH_INFO"]
    return browser.post(address, hidden_fields(form), follow=True)


def predict(job, seconds, *, bound=None, first=False, made_at=None):
    made_at = made_at or timezone.now()
    Prediction.objects.create(
        job=job,
        is_first=first,
        made_at=made_at,
        finish_at=made_at + timedelta(seconds=seconds),
        finish_by=made_at + timedelta(seconds=bound or 2 * seconds),
        calibrated=True,
        source="speed of a test",
        provenance={},
    )


def sample(worker, ended_at, *, seconds, output_tokens, generation=1):
    WorkerSample.objects.create(
        worker=worker,
        generation=generation,
        counter_epoch=1,
        revision=worker.revision,
        slots=32,
        ended_at=ended_at,
        seconds=seconds,
        output_tokens=output_tokens,
    )


def rent(name, created_at, **fields):
    fields = {"hourly_micro_usd": 1_900_000, "storage_hourly_micro_usd": 100_000} | fields
    return Instance.objects.create(
        name=name,
        model_name="tiny",
        gpu_count=1,
        disk_gb=50,
        budget_micro_usd=10**9,
        created_at=created_at,
        expires_at=created_at + timedelta(days=9),
        **fields,
    )
