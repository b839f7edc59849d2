from django.apps import AppConfig
from django.db.backends.signals import connection_created

from inferenceflow.settings.database import configure_session


class InferenceFlowConfig(AppConfig):
    name = label = "inferenceflow"
    verbose_name = "InferenceFlow"

    def ready(self) -> None:
        # Here and not in __init__.py, so that the client's commands do not load Celery.
        import inferenceflow.celery  # noqa: F401

        connection_created.connect(configure_session)
