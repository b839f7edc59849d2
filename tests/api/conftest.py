from unittest import mock

import httpx2
import openai
import pytest

from tests.factories import make_customer
from tests.scheduling.conftest import harness, model

__all__ = ["harness", "model"]


@pytest.fixture(autouse=True)
def _no_control_worker():
    """Each test runs the control worker's background tasks itself, when it needs them."""
    with mock.patch.multiple(
        "scheduling.notify", request_task=mock.DEFAULT, wake_dispatcher=mock.DEFAULT
    ):
        yield


@pytest.fixture
def customer(transactional_db):
    return make_customer("acme", 5_000_000)


@pytest.fixture
def stranger(transactional_db):
    return make_customer("stranger", 1_000_000)


@pytest.fixture
def sdk(web_url, customer):
    """The official client, which here checks every answer against its own types."""
    with openai.OpenAI(
        base_url=f"{web_url}/v1",
        api_key=customer.secret,
        _strict_response_validation=True,
    ) as client:
        yield client


@pytest.fixture
def http(web_url, customer):
    """A raw HTTP client, for what the SDK would never send."""
    headers = {"Authorization": f"Bearer {customer.secret}"}
    with httpx2.Client(base_url=f"{web_url}/v1", headers=headers) as client:
        yield client
