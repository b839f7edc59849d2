"""HTTP calls to the server, and what each kind of failure means."""

import email.utils
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
import msgspec

from workers.engines import RejectedError
from workers.engines.server.metrics import Load, parse_load
from workers.engines.server.options import KEY_VARIABLE, ServerOptions
from workers.messages import MAX_REPORT_BYTES

CHECK_SECONDS = 10  # The time limit of a connection, and of a call that runs no model.
# Statuses below 500 that do not blame the request. TGI answers 424 when its model has failed.
_PASSING_FAULTS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.FAILED_DEPENDENCY)


class ServerError(Exception):
    """The server failed. The message is for the operator, and quotes no request."""


class UnreachableError(ServerError):
    """The request did not reach a model, so it cannot be the cause."""


class MisconfiguredError(UnreachableError):
    """The server answers, but the worker's URL, key or model is wrong for it."""


class OverloadedError(ServerError):
    def __init__(self, status: int, retry_after: float) -> None:
        super().__init__(f"it answers {status}")
        self.retry_after = retry_after


class ListedModel(msgspec.Struct):
    id: str
    owned_by: Any = None
    max_model_len: Any = None


class _ModelList(msgspec.Struct):
    data: list[ListedModel]


class _Response(NamedTuple):
    status: int
    body: bytes


class Client:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {options.key}"} if options.key else None,
            # Servers close idle connections after five seconds, and a request could cross that.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def find_model(self) -> ListedModel:
        """The server's entry for our model. Raises ServerError."""
        url, wanted = f"{self._options.api_url}/models", self._options.model
        response = await self._call("GET", url, seconds=CHECK_SECONDS)
        try:
            models = msgspec.json.decode(response.body, type=_ModelList).data
        except (msgspec.DecodeError, RecursionError):
            raise MisconfiguredError(
                f"{url} answers {response.status} with no list of models: check --server-url"
            ) from None
        if found := next((model for model in models if model.id == wanted), None):
            return found
        names = ", ".join(repr(model.id) for model in models)[:500] or "none"
        raise MisconfiguredError(
            f"it has no model {wanted!r} (it lists {names}): give its name with --server-model"
        )

    async def read_load(self) -> Load | None:
        with suppress(ServerError, RejectedError):
            response = await self._call("GET", self._options.metrics_url, seconds=CHECK_SECONDS)
            return parse_load(response.body.decode(errors="replace"))
        return None

    async def post(self, endpoint: str, body: Mapping[str, Any]) -> bytes:
        """Returns the answer. Raises RejectedError if the request is at fault, else ServerError."""
        url = self._options.api_url + endpoint.removeprefix("/v1")
        response = await self._call("POST", url, data=msgspec.json.encode(body))
        if response.status == HTTPStatus.OK:
            return response.body
        if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            await self.find_model()  # A server that has lost the model answers the same.
            raise RejectedError(f"This model's server does not serve {endpoint}.")
        raise self._rejection(response)

    async def _call(
        self, method: str, url: str, *, data: bytes | None = None, seconds: float | None = None
    ) -> _Response:
        try:
            async with self._session.request(
                method,
                url,
                data=data,
                headers={"Content-Type": "application/json"} if data else None,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CHECK_SECONDS),
                allow_redirects=False,
            ) as response:
                _check_status(response)
                return _Response(response.status, await _read(response))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise UnreachableError(f"it cannot be reached ({error})") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"it gave no response ({type(error).__name__})") from None

    def _rejection(self, response: _Response) -> RejectedError:
        """The server's own explanation, without its address or its key."""
        error: Any = None
        with suppress(msgspec.DecodeError, RecursionError, AttributeError, UnicodeError):
            fields = msgspec.json.decode(response.body)
            error = fields.get("error") or fields
        details = error if isinstance(error, dict) else {"message": error}
        message, param = details.get("message") or details.get("detail"), details.get("param")
        if not isinstance(message, str):
            message = f"This model's server refused the request, with status {response.status}."
        for secret in filter(None, (self._options.key, self._options.host)):
            message = message.replace(secret, "…")
        return RejectedError(message, param=param[:200] if isinstance(param, str) else None)


def _check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        raise OverloadedError(status, _seconds_until(response.headers.get("Retry-After", "")))
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN):
        raise MisconfiguredError(f"it answers {status}: set {KEY_VARIABLE} to a key that it takes")
    if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
        raise MisconfiguredError(f"it redirects ({status}): give --server-url its final address")
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _PASSING_FAULTS:
        raise ServerError(f"it answers {status}")


def _seconds_until(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_REPORT_BYTES:
            raise RejectedError.too_large()
    return bytes(body)
