"""The stack's side of `prepare_stack`, which does all that needs Django in a single process."""

from collections.abc import Mapping

import msgspec

from inferenceflow.stack.gpu_assignment import GpuAssignment
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import Model
from inferenceflow.stack.services import PYTHON, ConfigCheckingProcess

ADMIN_USER = "admin"
ADMIN_PASSWORD = "admin-password"  # The names of secrets in the home.
TRIAL_KEY = "trial-key"

# The lines by which the command tells how far it is.
PREPARED = "The database is prepared."
WORKER_READY = "{} is ready."


class PrepareRequest(msgspec.Struct):
    """The command's one argument."""

    models: list[Model]
    workers: dict[str, str]  # The name of each, and of its model.
    is_shared: bool


class Preparation(ConfigCheckingProcess):
    """Ready once the database is. Ends once every worker is."""

    def __init__(
        self, home: Home, env: Mapping[str, str], assignment: GpuAssignment, *, is_shared: bool
    ) -> None:
        workers = {each.name: model.name for model in assignment for each in assignment[model]}
        request = msgspec.json.encode(PrepareRequest(list(assignment), workers, is_shared)).decode()
        command = [*PYTHON, "inferenceflow", "prepare_stack", request]
        super().__init__("prepare", command, logs=home.logs, env=env, cwd=home.path)

    def start(self) -> None:
        self.log.unlink(missing_ok=True)
        super().start()

    def is_ready(self) -> bool:
        return self._said(PREPARED)

    def saw(self, worker: str) -> bool:
        return self._said(WORKER_READY.format(worker))

    def _said(self, line: str) -> bool:
        return line in self.log.read_text(errors="replace").splitlines()
