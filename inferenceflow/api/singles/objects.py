"""A single request as the API shows it: a Response object, another answer, or an error."""

import json
from typing import Any

import msgspec
from django.http import HttpResponse

from scheduling.models import Job, Outcome, SingleRequest
from scheduling.singles import reading
from scheduling.singles.calls import Call
from scheduling.singles.stopping import NO_CAPACITY
from workers.messages import error_body

Status = SingleRequest.Status
Object = dict[str, Any]

_UNANSWERED: Object = {
    "object": "response",
    "output": [],
    "error": None,
    "incomplete_details": None,
    "usage": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}


def json_response(body: Object, status: int = 200) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(body), "application/json", status)


def current_response(single: SingleRequest) -> Object:
    """The Response object, as it is now."""
    if single.status == Status.OPEN:
        return response_object(single, "in_progress" if reading.is_leased(single) else "queued")
    outcome = reading.outcome_of(single)
    if single.status == Status.CANCELLED or outcome is None:
        return response_object(single, "cancelled")
    if single.status == Status.FAILED:
        return response_object(single, "failed") | {"error": _response_error(outcome)}
    return answered_response(single, outcome)


def response_object(single: SingleRequest, status: str) -> Object:
    """The Response object of a request that has no answer."""
    given: Object = json.loads(single.echoed)["given"]
    return _UNANSWERED | given | {"status": status} | _own(single)


def answered_response(single: SingleRequest, outcome: Outcome) -> Object:
    return msgspec.json.decode(outcome.body, type=Object) | _own(single)


def answer_of(call: Call, single: SingleRequest, outcome: Outcome) -> Object:
    """The answer to a call that waited."""
    if call.endpoint == Job.Endpoint.RESPONSES:
        return answered_response(single, outcome)
    tier = {"service_tier": "flex" if call.flex else "default"}
    return msgspec.json.decode(outcome.body, type=Object) | tier


def error_response(outcome: Outcome | None) -> HttpResponse:
    """The reply to a call that waited and got no answer."""
    if outcome is None:
        message = "The answer could not be sent in time, and was not charged: try again."
        return json_response(error_body(message, status_code=503, code="unavailable"), 503)
    if outcome.status_code is None:
        status, error = 429 if outcome.error_code == NO_CAPACITY else 503, json.loads(outcome.body)
        body = error_body(error["message"], status_code=status, code=error["code"])
        return json_response(body, status)
    # An untrusted host may send any status.
    response = HttpResponse(outcome.body, "application/json", 400 if _is_invalid(outcome) else 500)
    if outcome.error_code == "engine_crashed":
        response["x-should-retry"] = "false"
    return response


def _own(single: SingleRequest) -> Object:
    """The fields of a Response that the engine knows nothing of."""
    is_background = single.job.kind == Job.Kind.BACKGROUND
    fields = {"id": single.public_id, "created_at": int(single.created_at.timestamp())}
    added = {"deadline_at": int(single.deadline_at.timestamp()), "repriced": single.is_repriced}
    extension = {"inferenceflow": added} if is_background else {}
    return fields | {"background": is_background, **json.loads(single.echoed)["ours"]} | extension


def _is_invalid(outcome: Outcome) -> bool:
    return outcome.status_code is not None and outcome.status_code < 500


def _response_error(outcome: Outcome) -> Object:
    """A failed Response's error. OpenAI's codes have none for expiry, so the message says it."""
    try:
        body = json.loads(outcome.body)
        message = str(body.get("error", body)["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        message = "The engine failed on this request."
    code = "invalid_prompt" if _is_invalid(outcome) else "server_error"
    return {"code": code, "message": message.encode(errors="replace").decode()}
