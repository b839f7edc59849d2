"""The console as a browser without JavaScript uses it, with the control plane a step at a time."""

import html
import json
import re

import msgspec
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from inferenceflow.console import background
from scheduling.models import Job

REVIEWS = b"id,review\n" + b"".join(b"%d,Review number %d\n" % (n, n) for n in range(1, 9))


def signed_in(customer):
    client = Client(headers={"Accept": "text/html"})
    assert client.post("/sign-in", {"key": customer.secret}).status_code == 302
    return client


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page.text)).split())


def token_of(page):
    return {"form_token": re.search(r'name="form_token" value="([^"]+)"', page.text)[1]}


def link(page, label):
    found = re.search(rf'href="([^"]+)"[^>]*>(?:<i [^>]+></i>)?{re.escape(label)}', page.text)
    return found and html.unescape(found[1])


def run_steps(customer):
    for is_large in (False, True) * 3:
        background.run_next(customer.tenant.pk, is_large)


def upload(browser, customer, content=REVIEWS, name="reviews.csv"):
    """Returns the address of the page that asks for the prompt."""
    reply = browser.post("/batches/new", {"file": SimpleUploadedFile(name, content)})
    run_steps(customer)
    return reply.url


def draft(browser, customer, page, **fields):
    reply = browser.post(page, {"model": "tiny", "prompt": "Rate: {review}"} | fields)
    run_steps(customer)
    return reply.url.partition("#")[0]


def submit(browser, harness, page, **terms):
    reply = browser.post(page, {"tier": "24h"} | terms)
    harness.run_background_tasks()
    return Job.objects.get(public_id=reply.url.removeprefix("/batches/"))


def answer(harness, worker, say=lambda prompt: f"Re {prompt}"):
    """Answer all that can be leased. Where `say` gives None, the request fails."""
    harness.dispatch()
    while requests := worker.take():
        for request in requests:
            text = say(json.loads(bytes(request.body))["messages"][-1]["content"])
            if text is None:
                body = {"error": {"message": "The engine refused.", "code": "refused"}}
                worker.answer(request, status_code=400, body=msgspec.Raw(json.dumps(body)))
            else:
                body = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
                worker.answer(request, body=msgspec.Raw(json.dumps(body)))
        worker.beat()
        harness.dispatch()
    harness.run_background_tasks()


def table_of(browser, customer, job):
    """The download of the table with the job's answers."""
    browser.get(f"/batches/{job}")
    run_steps(customer)
    return browser.get(link(browser.get(f"/batches/{job}"), "Download the table"))
