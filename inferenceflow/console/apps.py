from django.apps import AppConfig


class ConsoleConfig(AppConfig):
    name = "inferenceflow.console"
    label = "console"
