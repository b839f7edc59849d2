from tests.api.conftest import customer, http, sdk, stranger

__all__ = ["customer", "http", "sdk", "stranger"]
