"""Token counts and prices."""

from collections.abc import Iterable
from dataclasses import dataclass

MILLION = 1_000_000


@dataclass(frozen=True, slots=True)
class Tokens:
    input: int = 0
    output: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.input + other.input, self.output + other.output)

    def __sub__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.input - other.input, self.output - other.output)


@dataclass(frozen=True, slots=True)
class Price:
    """Input and output rates, in micro-USD for a million tokens."""

    input: int
    output: int

    def cost(self, tokens: Tokens) -> int:
        """The cost in micro-USD, rounded up. Pass a job's total, so that rounding happens once."""
        return -(-(tokens.input * self.input + tokens.output * self.output) // MILLION)

    def bound(self, reported: Tokens, worst: Tokens) -> Tokens:
        """The reported usage, capped so that it never costs more than the worst case.

        An engine may count a few more input tokens than validation did. Its count is accepted as
        long as the unused part of the output limit pays for the difference.
        """
        output = min(reported.output, worst.output)
        unused = worst.output - output
        spare = min(unused, unused * self.output // self.input) if self.input else unused
        return Tokens(min(reported.input, worst.input + spare), output)


def cost_of(parts: Iterable[tuple[Price, Tokens]]) -> int:
    """The cost in micro-USD of tokens at several prices, rounded up once."""
    total = sum(used.input * price.input + used.output * price.output for price, used in parts)
    return -(-total // MILLION)
