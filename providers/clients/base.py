"""The base provider client: calls have time, size and retry limits, and errors hold no secrets."""

import abc
import asyncio
import functools
import hashlib
import ipaddress
import json
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, ClassVar

import httpx

from providers.errors import OutcomeUnknownError, ProviderError
from providers.offers import Machine, Offer

ATTEMPTS = 3
MAX_WAIT_SECONDS = 10
MAX_REPLY_BYTES = 32 * 2**20
MAX_PAGES = 100
MAX_LISTING_SECONDS = 120


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    name: str
    offer: Offer
    image: str
    disk_gb: int
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    registry: str = ""  # The provider's id of the credential for a private image.


class Client(abc.ABC):
    name: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, url: str, key: str, *, timeout_seconds: float = 20) -> None:
        self._url = url.strip().rstrip("/")
        self._key = key.strip()
        self._timeout_seconds = timeout_seconds

    @abc.abstractmethod
    def offers(self) -> list[Offer]: ...

    @abc.abstractmethod
    def machines(self) -> list[Machine]: ...

    def create(self, launch: Launch) -> Machine:
        raise ProviderError(f"{self.title} is read-only here: only RunPod can be rented.")

    def delete(self, machine_id: str) -> None:
        raise ProviderError(f"{self.title} is read-only here: delete it in its own console.")

    @property
    def fingerprint(self) -> str:
        """A short hash that identifies the API key without revealing it."""
        return hashlib.sha256(f"{self._url} {self._key}".encode()).hexdigest()[:16]

    def _read(self, path: str, *, method: str = "GET", **request: Any) -> dict[str, Any]:
        """Sends a read-only call, with retries, and returns its JSON."""
        for attempt in range(1, ATTEMPTS):
            try:
                reply = self._send(method, path, **request)
            except _NoReplyError:
                sleep(attempt / 2)
                continue
            if (seconds := self._retry_seconds(reply, attempt)) is None:
                return self._parse(reply)
            sleep(seconds)
        return self._parse(self._send(method, path, **request))

    def _retry_seconds(self, reply: httpx.Response, attempt: int) -> float | None:
        if reply.status_code != httpx.codes.TOO_MANY_REQUESTS and not reply.is_server_error:
            return None
        asked = reply.headers.get("Retry-After", "")
        seconds = float(asked) if re.fullmatch(r"\d+(\.\d+)?", asked) else attempt
        return seconds if seconds <= MAX_WAIT_SECONDS else None

    def _pages(self) -> Iterator[int]:
        """Yields page numbers, then raises at the limit: an unread page could hold a rented pod."""
        deadline = monotonic() + MAX_LISTING_SECONDS
        for page in range(MAX_PAGES):
            if monotonic() < deadline:
                yield page
        raise ProviderError(f"{self.title}'s list did not end within {MAX_PAGES} pages or in time.")

    def _parse(self, reply: httpx.Response) -> dict[str, Any]:
        if not reply.is_success:
            status = reply.status_code
            # The status of a gateway's HTML error page says nothing about the resource.
            is_html = "html" in reply.headers.get("Content-Type", "")
            kind = ProviderError if reply.is_client_error and status != 408 else OutcomeUnknownError
            sentence = f"{self.title} {self._describe_error(reply)} (HTTP {status})."
            raise kind(sentence, status=None if is_html else status)
        try:
            body = json.loads(reply.content) if reply.status_code != 204 else {}
        except (ValueError, RecursionError):
            raise self._malformed() from None
        if not isinstance(body, dict):
            raise self._malformed()
        return body

    def _describe_error(self, reply: httpx.Response) -> str:
        """Describes an error reply without quoting it, since it may echo secrets that were sent."""
        return {
            401: "refused the API key",
            402: "needs more credit on the account",
            403: "denied access: check the API key's permissions",
            429: "is limiting the rate of calls: try again later",
        }.get(reply.status_code, "failed" if reply.is_server_error else "refused the call")

    def _malformed(self) -> OutcomeUnknownError:
        return OutcomeUnknownError(f"{self.title} sent a reply that does not follow its API.")

    def _rows(self, value: object) -> list[dict[str, Any]]:
        if not isinstance(value, list):
            raise self._malformed()
        return [row for row in value if isinstance(row, dict)]

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        self._check_settings()
        try:
            return asyncio.run(self._request(method, path, **request))
        except (httpx.ConnectError, httpx.ProxyError):
            raise _NoReplyError(f"{self.title} could not be reached.") from None
        except TimeoutError:
            message = f"{self.title} did not answer within {self._timeout_seconds:g} seconds."
            raise _LostReplyError(message) from None
        except httpx.HTTPError:
            raise _LostReplyError(f"The connection to {self.title} broke.") from None

    async def _request(self, method: str, path: str, **request: Any) -> httpx.Response:
        # httpx's timeout is per read, so a slow reply could last for ever. asyncio's is per call.
        async with (
            asyncio.timeout(self._timeout_seconds),
            httpx.AsyncClient(
                headers={"Authorization": f"Bearer {self._key}", "User-Agent": "inferenceflow"},
                timeout=None,
                verify=_tls(),
                trust_env=not is_loopback(httpx.URL(self._url).host),
            ) as client,
            client.stream(method, self._url + path, **request) as reply,
        ):
            body = bytearray()
            async for piece in reply.aiter_bytes():
                body += piece
                if len(body) > MAX_REPLY_BYTES:
                    raise OutcomeUnknownError(f"{self.title}'s reply is too large to read.")
        reply.headers.pop("Content-Encoding", None)
        return httpx.Response(reply.status_code, headers=reply.headers, content=bytes(body))

    def _check_settings(self) -> None:
        if not re.fullmatch(r"[!-~]+", self._key):
            raise ProviderError(f"The {self.title} API key is empty or has a stray character.")
        try:
            url = httpx.URL(self._url)
            is_safe = url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))
            is_valid = is_safe and url.host and (url.port or 0) < 2**16
        except (httpx.InvalidURL, ValueError):
            is_valid = False
        if not is_valid:
            raise ProviderError(f"{self.name.upper()}_API_URL must be an https:// address.")


class _NoReplyError(ProviderError):
    pass


class _LostReplyError(_NoReplyError, OutcomeUnknownError):
    pass


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
