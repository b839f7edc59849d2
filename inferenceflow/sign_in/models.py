from django.conf import settings
from django.db import models
from django.utils import timezone

from billing.models import Tenant


class Identity(models.Model):
    """An OIDC user, identified by issuer and subject. Never by email, which may change owner."""

    issuer = models.CharField(max_length=500)
    subject = models.CharField(max_length=255)
    email = models.CharField(max_length=254, blank=True)  # As last verified.
    user = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+"
    )
    tenant = models.OneToOneField(Tenant, models.PROTECT, null=True, related_name="+")
    is_blocked = models.BooleanField(
        "blocked", default=False, help_text="Cannot sign in or make keys. Revoke its keys as well."
    )
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name_plural = "identities"
        constraints = [
            models.UniqueConstraint(name="one_identity_a_subject", fields=["issuer", "subject"])
        ]

    def __str__(self) -> str:
        return self.email or self.subject
