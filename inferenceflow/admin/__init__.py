"""The operator's pages. They change money and jobs only through services."""

from django.contrib import admin

from inferenceflow.admin import (
    books,
    catalog,
    identities,
    instances,
    jobs,
    operators,
    tenants,
    wallets,
    webhooks,
    workers,
)

__all__ = [
    "books",
    "catalog",
    "identities",
    "instances",
    "jobs",
    "operators",
    "tenants",
    "wallets",
    "webhooks",
    "workers",
]

admin.site.index_title = "Overview"
