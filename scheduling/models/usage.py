from django.db import models

from scheduling.models.jobs import Job


class DailyUsage(models.Model):
    """A job's answered requests and tokens on one day (UTC), kept after its lines are purged."""

    job = models.ForeignKey(Job, models.CASCADE, db_index=False, related_name="+")
    day = models.DateField(db_index=True)
    requests = models.PositiveIntegerField()
    input_tokens = models.PositiveBigIntegerField()
    output_tokens = models.PositiveBigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(name="one_usage_a_day", fields=["job", "day"])]

    def __str__(self) -> str:
        return f"{self.job} on {self.day}"
