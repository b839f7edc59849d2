"""The Django admin, for operators. It changes money and jobs only through services."""

from django.contrib import admin

from inferenceflow.admin import (  # noqa: F401 - importing a module registers its admins.
    catalog,
    identities,
    instances,
    jobs,
    launches,
    operators,
    reconciliation,
    tenants,
    wallets,
    webhooks,
    workers,
)

admin.site.index_title = "Overview"
