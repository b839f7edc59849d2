"""Each gives a running stand-in, with Django's settings pointed at it."""

import contextlib

import pytest

from tests.providers.stand_ins.read_only import Lambda, Vast
from tests.providers.stand_ins.runpod import RunPod


def _serving(stand_in, settings):
    with contextlib.closing(stand_in):
        for name, value in stand_in.env.items():
            setattr(settings, name, value)
        yield stand_in


@pytest.fixture
def runpod(settings):
    yield from _serving(RunPod(), settings)


@pytest.fixture
def vast(settings):
    yield from _serving(Vast(), settings)


@pytest.fixture
def lambda_cloud(settings):
    yield from _serving(Lambda(), settings)
