from tests.families.conftest import register, serve
from tests.scheduling.conftest import customer, model, plant

__all__ = ["customer", "model", "plant", "register", "serve"]
