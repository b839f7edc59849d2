"""Failures as one short sentence, with no key in it and nothing that a provider wrote."""


class ProviderError(Exception):
    """It is certain that nothing was changed at the provider."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class OutcomeUnknownError(ProviderError):
    """The call may have taken effect."""
