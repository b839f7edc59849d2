"""Signs and posts one delivery over HTTP. Nothing here touches the database."""

import asyncio
import functools
import json
import ssl
from contextlib import suppress
from dataclasses import dataclass

import httpx
from django.utils import timezone
from standardwebhooks.webhooks import Webhook

from inferenceflow.webhooks.models import Delivery
from inferenceflow.webhooks.targets import ForbiddenTargetError, parse_url, permitted_addresses

TIMEOUT_SECONDS = 15
_CONNECT_SECONDS = 5  # Leaves time for a host's other addresses.


@dataclass(frozen=True, slots=True)
class Reply:
    status_code: int | None  # None if no answer came.
    error: str = ""  # Empty for a success.


def send(delivery: Delivery) -> Reply:
    url, body = parse_url(delivery.endpoint.url), _body(delivery)
    try:
        addresses = permitted_addresses(url)
        status = asyncio.run(_post(url, addresses, _headers(delivery, body), body))
    except ForbiddenTargetError as error:
        return Reply(None, str(error))
    except (TimeoutError, httpx.TimeoutException):
        return Reply(None, "The endpoint did not answer in time.")
    except (OSError, httpx.ConnectError):
        return Reply(None, "The endpoint cannot be reached: check its name, port and certificate.")
    except httpx.HTTPError:
        return Reply(None, "The endpoint broke off, or did not answer in HTTP.")
    return Reply(status, "" if 200 <= status < 300 else f"The endpoint answered {status}.")


def _body(delivery: Delivery) -> str:
    return json.dumps(
        {
            "id": delivery.event_id,
            "object": "event",
            "type": delivery.event_type,
            "created_at": int(delivery.created_at.timestamp()),
            "data": {"id": delivery.batch_id},
        }
    )


def _headers(delivery: Delivery, body: str) -> dict[str, str]:
    now, secrets = timezone.now(), delivery.endpoint.signing_secrets
    signatures = (Webhook(secret).sign(delivery.event_id, now, body) for secret in secrets)
    return {
        "Content-Type": "application/json",
        "User-Agent": "InferenceFlow",
        "webhook-id": delivery.event_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


async def _post(url: httpx.URL, addresses: list[str], headers: dict[str, str], body: str) -> int:
    """POST to each address in turn. Async gives one total timeout; httpx's restart per byte."""

    async def post_to(address: str) -> int:
        request = httpx.Request(
            "POST",
            url.copy_with(host=address),
            headers={**headers, "Host": url.netloc.decode()},
            content=body,
            extensions={
                "sni_hostname": url.raw_host.decode(),
                "timeout": {"connect": _CONNECT_SECONDS},
            },
        )
        response = await transport.handle_async_request(request)
        await response.aclose()  # Unread, since it may be endless.
        return response.status_code

    # A bare transport follows no redirect and uses no proxy, either of which would evade the check.
    transport = httpx.AsyncHTTPTransport(verify=_tls())
    async with asyncio.timeout(TIMEOUT_SECONDS), transport:
        for address in addresses[:-1]:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await post_to(address)
        return await post_to(addresses[-1])


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
