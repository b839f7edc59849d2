from django.apps import AppConfig


class SchedulingConfig(AppConfig):
    name = label = "scheduling"
