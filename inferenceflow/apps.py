from django.apps import AppConfig


class InferenceFlowConfig(AppConfig):
    name = label = "inferenceflow"
    verbose_name = "InferenceFlow"

    def ready(self) -> None:
        # Here and not in __init__.py, so that the client's commands do not load Celery.
        import inferenceflow.celery  # noqa: F401
