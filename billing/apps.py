from django.apps import AppConfig


class BillingConfig(AppConfig):
    name = label = "billing"
