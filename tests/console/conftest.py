import pytest

from tests.console.pages import signed_in
from tests.scheduling.conftest import customer, harness, model  # noqa: F401


@pytest.fixture(autouse=True)
def _plain_http(settings):
    settings.SECURE_SSL_REDIRECT = False


@pytest.fixture
def browser(customer):  # noqa: F811
    return signed_in(customer)
