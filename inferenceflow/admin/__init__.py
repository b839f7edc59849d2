"""The operator's pages. They change money and jobs only through services."""

from django.contrib import admin

from inferenceflow.admin import (
    catalog,
    identities,
    instances,
    jobs,
    operators,
    reconciliation,
    tenants,
    wallets,
    webhooks,
    workers,
)

__all__ = [
    "catalog",
    "identities",
    "instances",
    "jobs",
    "operators",
    "reconciliation",
    "tenants",
    "wallets",
    "webhooks",
    "workers",
]

admin.site.index_title = "Overview"
