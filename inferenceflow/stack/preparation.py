"""Runs the `prepare_stack` command, which does all start-up work that needs Django."""

from collections.abc import Mapping

import msgspec

from inferenceflow.stack.gpu_assignment import GpuAssignment
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import Model
from inferenceflow.stack.services import PYTHON, ConfigCheckingProcess

ADMIN_USER = "admin"
ADMIN_PASSWORD = "admin-password"  # The names of secrets in the home.
TRIAL_KEY = "trial-key"

# The log lines by which the command reports progress.
PREPARED = "The database is prepared."
WORKER_READY = "{} is ready."


class PrepareRequest(msgspec.Struct):
    """The command's only argument, passed as JSON."""

    models: list[Model]
    workers: dict[str, str]  # Each worker's name, and its model's.
    is_shared: bool
    is_pooled: bool = False  # Then each worker may load any of the models.


class Preparation(ConfigCheckingProcess):
    """The command's process: ready once the database is, and exits once every worker is ready."""

    def __init__(
        self, home: Home, env: Mapping[str, str], assignment: GpuAssignment, *, is_shared: bool
    ) -> None:
        workers = {each.name: model.name for model in assignment for each in assignment[model]}
        is_pooled = any(each.options.pool for model in assignment for each in assignment[model])
        asked = PrepareRequest(list(assignment), workers, is_shared, is_pooled)
        request = msgspec.json.encode(asked).decode()
        command = [*PYTHON, "inferenceflow", "prepare_stack", request]
        super().__init__("prepare", command, logs=home.logs, env=env, cwd=home.path)

    def start(self) -> None:
        self.log.unlink(missing_ok=True)
        super().start()

    def is_ready(self) -> bool:
        return self._logged(PREPARED)

    def worker_is_ready(self, worker: str) -> bool:
        return self._logged(WORKER_READY.format(worker))

    def _logged(self, line: str) -> bool:
        return line in self.log.read_text(errors="replace").splitlines()
