from tests.families.conftest import register, serve
from tests.scheduling.conftest import customer, harness, model

__all__ = ["customer", "harness", "model", "register", "serve"]
