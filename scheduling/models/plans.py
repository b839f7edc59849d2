from django.db import models

from scheduling.models.catalog import ServedModel
from scheduling.policy.planner import Action


class Recommendation(models.Model):
    """The capacity planner's latest advice for a served model."""

    served_model = models.OneToOneField(ServedModel, models.CASCADE, primary_key=True)
    action = models.CharField(max_length=10, choices=[(each.value, each.value) for each in Action])
    count = models.PositiveIntegerField()  # Of workers to add or release.
    reason = models.TextField()
    too_late = models.BooleanField()
    offer_id = models.CharField(max_length=300, blank=True)
    workers = models.PositiveIntegerField()  # Ready or starting.
    startup_seconds = models.FloatField()
    startups_measured = models.PositiveIntegerField()  # At 0, `startup_seconds` is a guess.
    made_at = models.DateTimeField()

    def __str__(self) -> str:
        count = self.workers if self.action == Action.KEEP else self.count
        if not count:
            return self.reason
        workers = "1 worker" if count == 1 else f"{count} workers"
        return f"{self.action.capitalize()} {workers}. {self.reason}"
