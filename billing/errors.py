"""Errors that a user can act on. The API and the commands show their messages unchanged."""


class DomainError(Exception):
    """A refusal, whose message is one sentence that names the cause and, if possible, the fix."""

    code = "invalid_request"

    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.param = param


class NotFoundError(DomainError):
    code = "not_found"


class ConflictError(DomainError):
    code = "conflict"


class TooLargeError(DomainError):
    code = "too_large"


class InsufficientCreditError(DomainError):
    code = "insufficient_credit"


class LimitReachedError(DomainError):
    """The tenant has reached a quota. Retrying at once will not help."""

    code = "limit_reached"


class BusyError(DomainError):
    """There is no room for the request now. There may be soon."""

    code = "no_capacity"


class UnavailableError(DomainError):
    """The request cannot be served now, through no fault of its own."""

    code = "unavailable"


class UpstreamError(DomainError):
    """An outside service failed."""

    code = "upstream_error"
