"""The tenants that the service makes for its own work. What they are charged is not revenue."""

from django.db.models import Q, QuerySet

from billing.models import Tenant
from inferenceflow.operations import calibration

EXPERIMENT_PREFIX = "experiment:"


def internal_tenants() -> QuerySet[Tenant]:
    return Tenant.objects.filter(Q(name=calibration.TENANT) | Q(name__startswith=EXPERIMENT_PREFIX))
