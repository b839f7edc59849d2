import contextlib

import pytest

from scheduling.catalog.served_models import register_model
from scheduling.models import ModelRevision, ServedModel
from tests.families.scripted import Served
from tests.families.stand_ins import STAND_INS


@pytest.fixture
def register(db, tmp_path):
    """Takes a stand-in or its name. `as_released` forgets what version 0.1 did not record."""

    def register(stand_in, *, as_released=False, **options):
        folder = STAND_INS.get(stand_in) if isinstance(stand_in, str) else stand_in
        model = register_model(str(folder.write(tmp_path / "model")), **options)
        if as_released:
            ServedModel.objects.update(thinks_by_default=None)
            ModelRevision.objects.update(model_type="", renderer="")
        return ServedModel.objects.get(pk=model.pk)

    return register


@pytest.fixture
def serve(register):
    with contextlib.ExitStack() as cleanup:

        def serve(stand_in, *arguments, **options):
            model_type = register(stand_in).current_revision.model_type
            served = Served(register(stand_in, **options), model_type, *arguments)
            return cleanup.enter_context(contextlib.closing(served))

        yield serve
