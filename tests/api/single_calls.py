"""What the tests of single requests share. The test plays the worker."""

import json
from datetime import timedelta

import msgspec
from django.db.models import F

from scheduling.models import Job, SingleRequest
from scheduling.singles import sweeping
from tests.waiting import wait_until
from workers.engines.responses import _response, _settings
from workers.messages import Usage

MESSAGES = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": MESSAGES, "max_tokens": 100}
RESPONSE = {"model": "tiny", "input": "Hello", "max_output_tokens": 100}
CALL = {"id": "call_1", "type": "function", "function": {"name": "visit", "arguments": "{}"}}
INPUT, OUTPUT = 5, 10  # The tokens of each answer.
# In micro-USD, at the rates of `tests.scheduling.conftest`.
SOONEST_COST, CHEAPEST_COST = 3 * INPUT + 6 * OUTPUT, INPUT + 2 * OUTPUT
OPENING = 5_000_000


def completion(finish_reason="stop", **message):
    message = {"role": "assistant", "content": "Hi there", **message}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}
    usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    start = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "tiny"}
    return start | {"choices": [choice], "usage": usage}


def response(**changes):
    return _response(completion(**changes), Usage(INPUT, OUTPUT)) | _settings({"max_tokens": 100})


def wait_for_queued(count=1):
    assert wait_until(lambda: SingleRequest.objects.filter(status="open").count() == count, 20)


def answer_all(harness, worker, body, **changes):
    """Lease what can be leased, answer it and settle it. Returns how many requests that was."""
    harness.dispatch()
    raw = msgspec.Raw(json.dumps(body))
    count = worker.answer_all(body=raw, usage=Usage(INPUT, OUTPUT), **changes)
    harness.dispatch()
    return count


def let_pass(harness, **duration):
    """Move the single requests' times back, and run the periodic tasks."""
    ago = timedelta(**duration)
    times = ("created_at", "deadline_at", "expires_at")
    SingleRequest.objects.update(**{name: F(name) - ago for name in times})
    Job.objects.update(active_at=F("active_at") - ago)
    sweeping.sweep()
    harness.run_background_tasks()
    sweeping.purge()


def spent(customer):
    """What the customer has paid, once nothing is held."""
    assert customer.wallet.held_micro_usd == 0
    return OPENING - customer.wallet.available_micro_usd
