"""The tenants that the service creates for its own work. Their charges are not revenue."""

from django.db.models import Q, QuerySet

from billing.models import Tenant
from inferenceflow.operations import calibration

EXPERIMENT_PREFIX = "experiment:"


def internal_tenants() -> QuerySet[Tenant]:
    return Tenant.objects.filter(Q(name=calibration.TENANT) | Q(name__startswith=EXPERIMENT_PREFIX))
