"""The operator's pages. They change money and jobs only through services."""

from django.contrib import admin

from inferenceflow.admin import catalog, instances, jobs, tenants, wallets, workers

__all__ = ["catalog", "instances", "jobs", "tenants", "wallets", "workers"]

admin.site.site_header = admin.site.site_title = "InferenceFlow"
admin.site.index_title = "Operations"
admin.site.site_url = None
admin.site.enable_nav_sidebar = False  # The tables need the width.
