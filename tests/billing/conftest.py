from tests.scheduling.conftest import customer, model, plant

__all__ = ["customer", "model", "plant"]
