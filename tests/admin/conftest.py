import pytest

from tests.factories import make_customer


@pytest.fixture
def customer(db):
    return make_customer("acme", 5_000_000)


@pytest.fixture
def operator(db, client, django_user_model):
    """A signed-in superuser's browser."""
    user = django_user_model.objects.create(username="ops", is_staff=True, is_superuser=True)
    client.force_login(user)
    return client
