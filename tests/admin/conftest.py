import pytest
from django.contrib.auth.models import Permission
from django.utils import timezone

from scheduling.models import Worker
from tests.factories import make_customer, make_model
from tests.jobs import admitted_job


@pytest.fixture
def customer(db):
    return make_customer("acme", 5_000_000)


@pytest.fixture
def operator(db, client, django_user_model):
    """A signed-in superuser's browser."""
    user = django_user_model.objects.create(username="ops", is_staff=True, is_superuser=True)
    client.force_login(user)
    return client


@pytest.fixture
def staff(db, client, django_user_model):
    """Signs the same browser in as staff who have only the permissions that are named."""

    def sign_in(*codenames):
        user, _ = django_user_model.objects.get_or_create(username="staff", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return client

    return sign_in


@pytest.fixture
def job(customer):
    make_model()
    return admitted_job(customer)


@pytest.fixture
def worker(job, settings):
    settings.WORKER_SILENT_SECONDS = 600
    return Worker.objects.create(
        name="gpu-1",
        served_model=job.revision.served_model,
        revision=job.revision,
        state="ready",
        slots=32,
        boot_id="boot-marker",
        last_seen_at=timezone.now(),
    )
