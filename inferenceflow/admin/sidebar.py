"""The admin's sidebar, grouped by the operator's task instead of by Django app."""

from typing import Any

from django.apps import apps
from django.conf import settings
from django.http import HttpRequest
from django.urls import reverse

from inferenceflow.admin.base import list_url, may_view

# Each page's model, title and Material Symbol.
PAGES = {
    "": [
        ("scheduling.Job", "Jobs", "stacks"),
        ("scheduling.Worker", "Workers", "memory"),
        ("scheduling.ServedModel", "Served models", "deployed_code"),
        ("scheduling.Launch", "Launches", "rocket_launch"),
    ],
    "Customers": [
        ("billing.Tenant", "Tenants", "groups"),
        ("billing.ApiKey", "API keys", "key"),
        ("inferenceflow.Identity", "Identities", "fingerprint"),
        ("inferenceflow.WebhookEndpoint", "Webhook endpoints", "webhook"),
        ("inferenceflow.Delivery", "Webhook deliveries", "outbox"),
    ],
    "Money": [
        ("billing.Wallet", "Wallets", "account_balance_wallet"),
        ("billing.Rate", "Rates", "sell"),
        ("billing.Posting", "Postings", "receipt_long"),
        ("billing.Hold", "Holds", "lock_clock"),
        ("billing.TopUp", "Top-ups", "credit_card"),
        ("inferenceflow.BookCheck", "Last reconciliation", "balance"),
    ],
    "Rented machines": [
        ("providers.Instance", "Instances", "cloud"),
        ("providers.Finding", "Watchdog findings", "policy"),
    ],
    "Operators": [("auth.User", "Users", "person"), ("auth.Group", "Groups", "badge")],
}


def groups(request: HttpRequest) -> list[dict[str, Any]]:
    links = {title: _links(request, pages) for title, pages in PAGES.items()}
    links[""].insert(0, {"title": "Overview", "icon": "speed", "link": reverse("admin:index")})
    if settings.FLOWER_URL:
        flower = {"title": "Flower", "icon": "open_in_new", "link": settings.FLOWER_URL}
        links[""].append({**flower, "active": False})
    return [{"title": title, "items": items} for title, items in links.items()]


def _links(request: HttpRequest, pages: list[tuple[str, str, str]]) -> list[dict[str, Any]]:
    return [
        {"title": title, "icon": icon, "link": list_url(model)}
        for label, title, icon in pages
        if may_view(request, model := apps.get_model(label))
    ]
