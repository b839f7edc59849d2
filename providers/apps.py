from django.apps import AppConfig


class ProvidersConfig(AppConfig):
    name = label = "providers"
