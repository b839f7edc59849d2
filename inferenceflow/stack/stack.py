"""The local stack as one object, for `up`, `run`, tests, drills and benchmarks."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from inferenceflow.home import Home, write_env
from inferenceflow.stack.errors import AlreadyRunningError, StackError
from inferenceflow.stack.locks import lock, try_lock
from inferenceflow.stack.options import Model, StackOptions, default_model
from inferenceflow.stack.part import Part, stop_together, wait_until
from inferenceflow.stack.ports import LOOPBACK, free_port, is_free
from inferenceflow.stack.preparation import TRIAL_KEY, Preparation
from inferenceflow.stack.servers import Servers
from inferenceflow.stack.services import control_plane, gpu_workers
from inferenceflow.stack.supervisor import Supervisor

REMIND_SECONDS = 20
_GRACE_SECONDS = 1  # For a port or a lock that a stack just killed has yet to let go of.


class Stack:
    """Its parts: postgres, redis, web, dispatcher, control, beat, and local-1 to local-N."""

    def __init__(
        self,
        home: Path | None = None,
        options: StackOptions | None = None,
        *,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.home = Home(home.absolute()) if home else Home()
        self.options = options or StackOptions()
        model = self.options.model or (default_model() if self.options.workers else None)
        self.model = Model.of(model) if model else None
        self.port = self.options.port or free_port()
        self.parts: dict[str, Part] = {}
        self.workers: list[Part] = []
        # All that a management command needs to reach this stack.
        self.env: dict[str, str] = {}
        self._say = say
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def api_key(self) -> str:
        """The trial tenant's."""
        return self.home.secret_path(TRIAL_KEY).read_text().strip()

    def start(self) -> None:
        """Returns once the API answers and a worker is ready. A failure leaves nothing running."""
        try:
            self._claim()
            self._start_servers()
            self._start_services()
            self._announce()
        except OSError as error:
            self.stop()
            raise StackError(
                f"The stack cannot use {error.filename or self.home.path} ({error.strerror});"
                " mend that, or choose another INFERENCEFLOW_HOME."
            ) from error
        except BaseException:
            self.stop()
            raise

    def wait_for_all_workers(self) -> None:
        self._wait_for("every worker", lambda: self._preparation.exit_code == 0)

    def check(self) -> None:
        """Raises if the stack can no longer do its work."""
        failures = dict(self._supervisor.given_up)
        if failures and (self._supervisor.starting or len(failures) == len(self.workers)):
            raise next(iter(failures.values()))

    def kill(self, name: str) -> None:
        """SIGKILL a part and its children. It is started again, as after any death."""
        self._supervisor.kill(name)

    @contextlib.contextmanager
    def outage(self, name: str, *, orderly: bool = False) -> Iterator[None]:
        """Kill or stop a part, and keep it down for the length of the block."""
        with self._supervisor.suspended(name):
            if orderly:
                self.parts[name].stop()
            self.kill(name)
            yield

    def crash(self) -> None:
        """SIGKILL every part at once, for good. Only a new `Stack` starts in this home again."""
        self._supervisor.stop()
        for part in self.parts.values():
            part.send(signal.SIGKILL)
        for part in self.parts.values():
            part.kill()
        self.stop()

    def stop(self) -> None:
        self._cleanup.close()

    def _claim(self) -> None:
        self.home.path.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not wait_until(lambda: self._take(self.home.stack_lock), _GRACE_SECONDS):
            raise AlreadyRunningError(
                f"A stack is running in {self.home.path} already;"
                " stop it, or choose another INFERENCEFLOW_HOME."
            )
        self.home.client_env.unlink(missing_ok=True)
        if not wait_until(lambda: is_free(self.port), _GRACE_SECONDS):
            raise StackError(
                f"Port {self.port} is in use or not allowed; choose another with --port."
            )
        if not self._take(self.home.servers_lock):
            self._say("Waiting for a management command to finish with the database")
            self._cleanup.enter_context(lock(self.home.servers_lock))

    def _take(self, path: Path) -> bool:
        if held := try_lock(path):
            self._cleanup.enter_context(held)
        return held is not None

    def _start_servers(self) -> None:
        given = {**os.environ, **self.options.env}
        given = {name: value for name, value in given.items() if self.options.env.get(name) != ""}
        servers = Servers(self.home, given, durable=self.options.durable)
        for name, setting in (("PostgreSQL", "DATABASE_URL"), ("Redis", "REDIS_URL")):
            self._say(
                f"Using the {name} in {setting}" if given.get(setting) else f"Starting {name}"
            )
        self._cleanup.callback(servers.stop)
        servers.start()
        self.parts = {part.name: part for part in servers.parts}
        self.env = given | servers.settings
        self.env["INFERENCEFLOW_HOME"] = str(self.home.path)
        self.env["DJANGO_SETTINGS_MODULE"] = "inferenceflow.settings"

    def _start_services(self) -> None:
        dispatcher, *others = control_plane(self.home, self.env, self.port)
        if self.model:
            self.workers = gpu_workers(self.home, self.env, self.options, self.model)
        names = [worker.name for worker in self.workers]
        self._preparation = Preparation(self.home, self.env, self.model, names)
        # These stop from last to first. The dispatcher goes late, to settle what workers finish.
        for group in ([dispatcher], others, [self._preparation, *self.workers]):
            self._cleanup.callback(stop_together, group)
        self._supervisor = Supervisor(self._say)
        for server in self.parts.values():
            self._supervisor.watch(server)
        self._supervisor.start()
        self._cleanup.callback(self._supervisor.stop)

        self._preparation.start()
        self._supervisor.watch(self._preparation, once=True)
        self._launch(self.workers)  # Early, since they are the slowest to start.
        what = f"the database and the files of {self.model.name}" if self.model else "the database"
        self._wait_for(what, self._preparation.is_ready, self._preparation)
        self._launch([dispatcher, *others])

    def _launch(self, parts: Sequence[Part]) -> None:
        for part in parts:
            part.start()
            self.parts[part.name] = part
            self._supervisor.watch(part)

    def _announce(self) -> None:
        self._wait_for("the API", self.parts["web"].is_ready, self.parts["web"])
        if self.model and self.workers:
            slow = ", which can take a few minutes" if self.options.engine == "vllm" else ""
            what = f"a worker to load {self.model.name}{slow}"
            self._wait_for(what, self._preparation.saw_a_worker, self.workers[0])
        self._supervisor.starting = False
        self._cleanup.callback(self.home.client_env.unlink, missing_ok=True)
        write_env(self.home.client_env, self.client_env)

    @property
    def client_env(self) -> Mapping[str, str]:
        return {"OPENAI_BASE_URL": self.base_url, "OPENAI_API_KEY": self.api_key}

    def _wait_for(self, what: str, done: Callable[[], bool], part: Part | None = None) -> None:
        def done_unless_failed() -> bool:
            if self._preparation.exit_code:
                raise self._preparation.failure()
            self.check()
            return done()

        self._say(f"Waiting for {what}")
        began = time.monotonic()
        while not wait_until(done_unless_failed, REMIND_SECONDS):
            log = part.log if part else self.home.logs
            self._say(f"Still waiting after {time.monotonic() - began:.0f} s; see {log}")
