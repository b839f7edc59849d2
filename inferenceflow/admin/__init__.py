"""The operator's pages. They change money and jobs only through services."""

from django.contrib import admin

from inferenceflow.admin import books, catalog, instances, jobs, tenants, wallets, webhooks, workers

__all__ = ["books", "catalog", "instances", "jobs", "tenants", "wallets", "webhooks", "workers"]

admin.site.site_header = admin.site.site_title = "InferenceFlow"
admin.site.index_title = "Operations"
admin.site.site_url = None
admin.site.enable_nav_sidebar = False  # The tables need the width.
