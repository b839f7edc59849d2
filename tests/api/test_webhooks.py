import json
import shutil
import ssl
import subprocess
import threading
from datetime import timedelta
from ipaddress import ip_network
from unittest import mock

import openai
import pytest
from django.utils import timezone
from openai.types.webhooks import BatchCompletedWebhookEvent

from inferenceflow import tasks
from inferenceflow.models import Delivery, WebhookEndpoint
from inferenceflow.webhooks import outbox, sender, transport
from inferenceflow.webhooks.endpoints import EVENT_TYPES
from scheduling.jobs import transitions
from scheduling.models import Event, Job
from tests.api.calls import create_batch, error_of
from tests.api.loopback import serving
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def _loopback_is_listed(settings):
    settings.WEBHOOK_ALLOWED_NETWORKS = [ip_network("127.0.0.1/32")]


@pytest.fixture
def receiver():
    with serving() as server:
        yield server


def subscribe(sdk, server, event_types=EVENT_TYPES):
    return sdk.webhooks.create(name="ours", url=f"{server.url}/hook?a=1", event_types=event_types)


def end_a_batch(sdk, status="completed"):
    batch = create_batch(sdk)
    transitions.end(Job.objects.get(public_id=batch.id), Job.Status(status))
    return batch


def deliver(*, skip_the_pause=False):
    outbox.relay_events()
    if skip_the_pause:
        Delivery.objects.exclude(next_attempt_at=None).update(next_attempt_at=timezone.now())
    sender.start().join()


def unwrap(sdk, call, secret):
    return sdk.webhooks.unwrap(call.body, dict(call.headers), secret=secret)


def test_the_sdk_manages_endpoints(sdk, receiver):
    made = [subscribe(sdk, receiver) for _ in range(3)]
    first = sdk.webhooks.update(made[0].id, name="new", event_types=["batch.failed"])

    assert (first.name, first.url, first.event_types) == ("new", made[0].url, ["batch.failed"])
    assert sdk.webhooks.retrieve(first.id) == first
    assert made[0].signing_secret not in first.to_json()
    assert sdk.webhooks.event_types.list().data == EVENT_TYPES
    deleted = [sdk.webhooks.delete(endpoint.id).id for endpoint in sdk.webhooks.list(limit=1)]
    assert deleted == [endpoint.id for endpoint in reversed(made)]
    assert sdk.webhooks.list().data == []


def test_bad_endpoints_are_refused_by_name(http, settings, receiver):
    settings.MAX_WEBHOOK_ENDPOINTS = 1
    good = {"name": "ours", "url": receiver.url, "event_types": ["batch.failed"]}
    urls = [
        "ftp://a",
        "http://",
        "http://u:p@a/",
        "http://a:99999",
        "http://a..b",
        "http://[",
        "\0",
    ]

    for field, value in [
        *(("url", url) for url in urls),
        *(("event_types", types) for types in ([], ["eval.run.failed"], [{}], "batch.failed")),
        ("name", "\ud800"),
    ]:
        body = json.dumps(good | {field: value})
        reply = http.post(
            "/webhook_endpoints", content=body, headers={"Content-Type": "application/json"}
        )
        assert error_of(reply, 400)["param"] == field
    assert http.post("/webhook_endpoints", json=good).is_success
    error_of(http.post("/webhook_endpoints", json=good), 429)


def test_each_final_state_reaches_only_those_who_asked_once(sdk, receiver, stranger):
    endpoint = subscribe(sdk, receiver)
    with serving() as choosy, serving() as foreign:
        subscribe(sdk, choosy, ["batch.failed"])
        subscribe(sdk.with_options(api_key=stranger.secret), foreign)
        kinds = [kind for kind in EVENT_TYPES if kind.startswith("batch.")]
        ended = {kind: end_a_batch(sdk, kind.removeprefix("batch.")).id for kind in kinds}
        deliver()
        deliver(skip_the_pause=True)

    events = [unwrap(sdk, call, endpoint.signing_secret) for call in receiver.calls]
    assert [(event.type, event.data.id) for event in events] == list(ended.items())
    assert isinstance(events[0], BatchCompletedWebhookEvent)
    assert receiver.calls[0].path == "/hook?a=1"
    assert (len(choosy.calls), len(foreign.calls), Event.objects.count()) == (1, 0, 0)


def test_a_failure_is_retried_under_one_id_until_the_schedule_ends(sdk, receiver):
    with serving(lambda *_: (307, {"Location": receiver.url}, b"")) as moved:
        endpoint = subscribe(sdk, moved)
        end_a_batch(sdk)
        deliver()
        assert Delivery.objects.get().next_attempt_at > Delivery.objects.get().created_at
        for _ in range(11):
            deliver(skip_the_pause=True)

    assert (len(moved.calls), receiver.calls) == (10, [])
    assert len({(call.headers["webhook-id"], call.body) for call in moved.calls}) == 1
    assert "307" in sdk.webhooks.retrieve(endpoint.id).inferenceflow["last_error"]


def test_an_attempt_whose_process_died_is_made_again(sdk, receiver):
    subscribe(sdk, receiver)
    end_a_batch(sdk)
    outbox.relay_events()
    outbox.claim(1, busy_endpoints=[])

    deliver()
    assert receiver.calls == []
    deliver(skip_the_pause=True)
    assert Delivery.objects.get().delivered_at


def test_a_410_disables_the_endpoint_until_its_url_is_set_again(sdk, receiver):
    receiver.answer = lambda *_: (410, {}, b"")
    endpoint = subscribe(sdk, receiver)
    for _ in range(2):
        end_a_batch(sdk)
        deliver(skip_the_pause=True)

    assert len(receiver.calls) == 1
    assert sdk.webhooks.retrieve(endpoint.id).inferenceflow["disabled_at"]
    sdk.webhooks.update(endpoint.id, url=endpoint.url)
    end_a_batch(sdk)
    deliver()
    assert len(receiver.calls) == 2


def test_a_deleted_endpoint_gets_nothing_more(sdk, receiver):
    endpoint = subscribe(sdk, receiver)
    end_a_batch(sdk)
    outbox.relay_events()
    sdk.webhooks.delete(endpoint.id)

    deliver(skip_the_pause=True)

    assert receiver.calls == []


def test_rotation_keeps_the_old_secret_only_if_asked_and_for_a_day(sdk, receiver):
    def verifies(endpoint):
        assert sdk.webhooks.test(first.id, event_type="batch.completed").status_code == 200
        try:
            return bool(unwrap(sdk, receiver.calls[-1], endpoint.signing_secret))
        except openai.InvalidWebhookSignatureError:
            return False

    first = subscribe(sdk, receiver)
    second = sdk.webhooks.rotate_secret(first.id)
    assert (verifies(first), verifies(second)) == (False, True)
    third = sdk.webhooks.rotate_secret(first.id, keep_old_secret_active_for_24_hours=True)
    assert (verifies(second), verifies(third)) == (True, True)
    WebhookEndpoint.objects.update(old_secret_expires_at=timezone.now() - timedelta(seconds=1))
    assert (verifies(second), verifies(third)) == (False, True)


def test_a_hung_receiver_holds_up_neither_the_task_nor_other_endpoints(sdk, receiver):
    release = threading.Event()
    with serving(lambda *_: release.wait(60) and (200, {}, b"")) as hung:
        subscribe(sdk, hung), subscribe(sdk, receiver)
        for _ in range(3):
            end_a_batch(sdk)

        tasks.send_webhooks()

        assert wait_until(lambda: len(receiver.calls) == 3 and hung.calls, 10)
        assert len(hung.calls) == 1
        release.set()
        for thread in threading.enumerate():
            if thread.name == "webhook-sender":
                thread.join()
    assert not Delivery.objects.filter(delivered_at=None).exists()


def test_a_receiver_that_drips_its_answer_is_cut_off(sdk):
    stop = threading.Event()

    def drip(call, wire):
        wire.write(b"HTTP/1.1 200 OK\r\nX: ")
        while not stop.wait(0.02):
            wire.write(b"x")

    with serving(drip) as slow, mock.patch.object(transport, "TIMEOUT_SECONDS", 0.3):
        with pytest.raises(openai.BadRequestError, match="did not answer in time"):
            sdk.webhooks.test(subscribe(sdk, slow).id, event_type="batch.failed")
        stop.set()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_the_certificate_is_checked_against_the_name_and_not_the_address(sdk, tmp_path):
    pem = tmp_path / "localhost.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost", "-keyout", pem, "-out", pem]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)

    def send_to(host):
        url = f"https://{host}:{server.server_port}"
        endpoint = sdk.webhooks.create(name="tls", url=url, event_types=EVENT_TYPES)
        return sdk.webhooks.test(endpoint.id, event_type="batch.failed").status_code

    with serving(tls=tls) as server:
        with pytest.raises(openai.BadRequestError, match="certificate"):
            send_to("localhost")
        trusting = ssl.create_default_context(cafile=pem)
        with mock.patch.object(transport, "_tls", return_value=trusting):
            assert send_to("localhost") == 200
            with pytest.raises(openai.BadRequestError, match="certificate"):
                send_to("127.0.0.1")
    assert [call.headers["Host"] for call in server.calls] == [f"localhost:{server.server_port}"]
