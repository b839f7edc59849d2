"""The stack's side of `prepare_stack`, which does all that needs Django in a single process."""

from collections.abc import Mapping, Sequence

from inferenceflow.home import Home
from inferenceflow.stack.options import Model
from inferenceflow.stack.services import PYTHON, SelfExplaining

ADMIN_USER = "admin"
ADMIN_PASSWORD = "admin-password"  # The names of secrets in the home.
TRIAL_KEY = "trial-key"

# The lines by which the command tells how far it is.
PREPARED = "The database is prepared."
WORKER_READY = "A worker is ready."


class Preparation(SelfExplaining):
    """Ready once the database is. Ends once every worker is."""

    def __init__(
        self, home: Home, env: Mapping[str, str], model: Model | None, workers: Sequence[str]
    ) -> None:
        command = [*PYTHON, "inferenceflow", "prepare_stack", *workers]
        command += [f"--model={model.name}", f"--source={model.source}"] if model else []
        super().__init__("prepare", command, logs=home.logs, env=env, cwd=home.path)

    def start(self) -> None:
        self.log.unlink(missing_ok=True)
        super().start()

    def is_ready(self) -> bool:
        return self._said(PREPARED)

    def saw_a_worker(self) -> bool:
        return self._said(WORKER_READY)

    def _said(self, line: str) -> bool:
        return line in self.log.read_text(errors="replace").splitlines()
