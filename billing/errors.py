"""Refusals that a person can act on. The API and the commands show them as they are."""


class DomainError(Exception):
    """Its text is one sentence that names the cause and, where there is one, the mend."""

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
    """The tenant has as many of something as it may. Trying again at once will not help."""

    code = "limit_reached"


class UpstreamError(DomainError):
    """An outside service failed."""

    code = "upstream_error"
