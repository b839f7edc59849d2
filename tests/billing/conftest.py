from tests.scheduling.conftest import customer, harness, model

__all__ = ["customer", "harness", "model"]
