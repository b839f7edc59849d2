"""Provider errors. A message is one sentence, with no API key and no text from the provider."""


class ProviderError(Exception):
    """A call failed and, unless a subclass says otherwise, changed nothing at the provider."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class OutcomeUnknownError(ProviderError):
    """A call failed, but may have taken effect."""
