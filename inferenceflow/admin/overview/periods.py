"""Time ranges that end now, divided into equal steps for a plot."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import DateTimeField, Expression, F, Func, Value

_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Period:
    title: str
    step: timedelta
    steps: int
    label_format: str

    def starts(self, now: datetime) -> list[datetime]:
        """The start of each step, aligned to round times. The last step contains `now`."""
        last = now - (now - _EPOCH) % self.step
        return [last - self.step * back for back in reversed(range(self.steps))]

    def labels(self, starts: list[datetime]) -> list[str]:
        return [start.strftime(self.label_format) for start in starts]

    def start_of(self, moment: F | Expression) -> Func:
        """A SQL expression for the start of the step that contains `moment`."""
        arguments = (Value(self.step), moment, Value(_EPOCH))
        return Func(*arguments, function="date_bin", output_field=DateTimeField())


MONEY_PERIODS = {
    "1h": Period("last hour", timedelta(minutes=5), 12, "%H:%M"),
    "24h": Period("last 24 hours", timedelta(hours=1), 24, "%H:%M"),
    "30d": Period("last 30 days", timedelta(days=1), 30, "%b %d"),
}
