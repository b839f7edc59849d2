"""The error of a request that cannot run."""


class RequestError(Exception):
    """A well-formed request that cannot run. It fails alone, with status 400."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str = "invalid_parameter"
    ) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def missing_parameter(param: str) -> RequestError:
    message = f"The parameter `{param}` is required."
    return RequestError(message, param=param, code="missing_required_parameter")
