"""A 95% upper bound on a job's finish, by split conformal prediction from earlier errors.

An error is measured in units of the forecast's own `spread`, so one quantile serves a lone job on
an idle service and a small one on a busy service alike.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE = 0.95
_SPREAD = 0.3
# Stands for the next error, which conformal prediction takes to be infinite. So until there are
# 19 errors, the margin is this or the worst of them.
_PRIOR_ERROR = 1.0
_MIN_MARGIN = 0.5  # A run of exact predictions says little about the next kind of job.


class Forecast(NamedTuple):
    """A job's predicted duration, in seconds from now."""

    median: float
    contention_delay: float = 0  # What later jobs could add: the median times their load.

    @property
    def spread(self) -> float:
        """The scale of its error. Whether later jobs come is far less certain than known work."""
        return _SPREAD * (self.median + 1) + self.contention_delay

    def error(self, real_seconds: float) -> float:
        return (real_seconds - self.median) / self.spread

    def bound(self, margin: float) -> float:
        return self.median + margin * self.spread

    def bound_of_promise(self, margin: float, time_left: float) -> float:
        """At most the deadline, which dispatch defends, unless the promise is nearly late."""
        return min(self.bound(margin), max(time_left, self.bound(_MIN_MARGIN)))


def conformal_margin(errors: Sequence[float]) -> float:
    """The 95% quantile of earlier forecasts' errors."""
    ranked = sorted([*errors, _PRIOR_ERROR])
    return max(_MIN_MARGIN, ranked[math.ceil(CONFIDENCE * len(ranked)) - 1])
