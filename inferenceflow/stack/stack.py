"""The local stack as one object, for `up`, `run`, tests, drills and benchmarks."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Self

from inferenceflow.stack.addresses import Addresses
from inferenceflow.stack.errors import AlreadyRunningError, StackError
from inferenceflow.stack.gpu_assignment import assign_gpus, by_name
from inferenceflow.stack.home import Home, write_env
from inferenceflow.stack.locks import lock, try_lock
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.ports import FLOWER_PORT, LOOPBACK, free_port, usual_or_free_port
from inferenceflow.stack.preparation import TRIAL_KEY, Preparation
from inferenceflow.stack.process import Process, stop_together, wait_until
from inferenceflow.stack.servers import Servers
from inferenceflow.stack.services import control_plane, flower, gpu_worker, web
from inferenceflow.stack.supervisor import Supervisor
from inferenceflow.stack.waiting import Waiter

# Settings that the stack generates unless they are given, and the names of their secrets.
GENERATED_SECRETS = {"FLOWER_PASSWORD": "flower-password", "METRICS_TOKEN": "metrics-token"}
_GRACE_SECONDS = 1  # For a port or a lock that a just-killed stack has yet to release.


class Stack:
    """Runs postgres, redis, web, dispatcher, control, beat, flower and workers local-1 to -N."""

    def __init__(
        self,
        home: Path | None = None,
        options: StackOptions | None = None,
        *,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.home = Home(home.absolute()) if home else Home()
        self.options = options or StackOptions()
        self.addresses = Addresses.of(self.options.listen)
        self.assignment = assign_gpus(self.options)  # Provisional, until `_fit_to_gpus`.
        self.model = next(iter(self.assignment), None)
        self.port = self.options.port or free_port()
        self.flower_port = self._choose_flower_port()
        self.processes: dict[str, Process] = {}
        self.workers: list[Process] = []
        # The environment that a management command needs to reach this stack.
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
    def flower_url(self) -> str:
        return f"http://{LOOPBACK}:{self.flower_port}"

    @property
    def flower_password(self) -> str:
        return self.env["FLOWER_PASSWORD"]

    @property
    def api_key(self) -> str:
        """The trial tenant's API key."""
        return self.home.secret_path(TRIAL_KEY).read_text().strip()

    def start(self) -> None:
        """Start everything, and wait for the API and the first workers. A failure stops it all."""
        try:
            self._lock_home()
            self._start_servers()
            self._fit_to_gpus()
            self._start_services()
            self._wait_until_ready()
        except OSError as error:
            self.stop()
            raise StackError(
                f"The stack cannot use {error.filename or self.home.path} ({error.strerror});"
                " fix that, or choose another INFERENCEFLOW_HOME."
            ) from error
        except BaseException:
            self.stop()
            raise

    def wait_for_all_workers(self) -> None:
        for worker in self.workers:
            if not self._preparation.worker_is_ready(worker.name):
                seen = functools.partial(self._preparation.worker_is_ready, worker.name)
                self._wait_for(worker.name, seen, worker, slow=True)

    def check(self) -> None:
        """Raise if a process failed for good during start-up, or if every worker has since."""
        failures = dict(self._supervisor.failures)
        if failures and (self._supervisor.starting or len(failures) == len(self.workers)):
            raise next(iter(failures.values()))

    def kill(self, name: str) -> None:
        """SIGKILL a process and its children. The supervisor restarts it, as after any crash."""
        self._supervisor.kill(name)

    @contextlib.contextmanager
    def outage(self, name: str, *, orderly: bool = False) -> Iterator[None]:
        """Kill or stop a process, and keep it down for the length of the block."""
        with self._supervisor.suspended(name):
            if orderly:
                self.processes[name].stop()
            self.kill(name)
            yield

    def crash(self) -> None:
        """SIGKILL every process at once, with no restart. Use a new `Stack` to start again."""
        self._supervisor.stop()
        for process in self.processes.values():
            process.send(signal.SIGKILL)
        for process in self.processes.values():
            process.kill()
        self.stop()

    def stop(self) -> None:
        self._cleanup.close()

    def _choose_flower_port(self) -> int | None:
        asked = self.options.flower_port
        if not self.options.flower:
            return None
        if asked is None and self.port != FLOWER_PORT:
            return usual_or_free_port(FLOWER_PORT)
        return asked or free_port()

    def _lock_home(self) -> None:
        self.home.path.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not wait_until(lambda: self._try_lock(self.home.stack_lock), _GRACE_SECONDS):
            raise AlreadyRunningError(
                f"A stack is running in {self.home.path} already;"
                " stop it, or choose another INFERENCEFLOW_HOME."
            )
        self.home.client_env.unlink(missing_ok=True)
        if not self._try_lock(self.home.servers_lock):
            self._say("Waiting for a management command to finish with the database")
            self._cleanup.enter_context(lock(self.home.servers_lock))
        self._check_ports()

    def _check_ports(self) -> None:
        ports = {
            "--port": self.port,
            "--flower-port": self.flower_port,
            "--redis-port": self.options.redis_port,
        }
        taken: set[int] = set()
        for flag, port in ports.items():
            if not port:
                continue
            is_free = functools.partial(self.addresses.are_free, port)
            if port in taken or not wait_until(is_free, _GRACE_SECONDS):
                raise StackError(
                    f"Port {port} is in use or not allowed; choose another with {flag}."
                )
            taken.add(port)

    def _try_lock(self, path: Path) -> bool:
        if held := try_lock(path):
            self._cleanup.enter_context(held)
        return held is not None

    def _start_servers(self) -> None:
        given = {**os.environ, **self.options.env}
        given = {name: value for name, value in given.items() if self.options.env.get(name) != ""}
        if self.options.redis_port and given.get("REDIS_URL"):
            raise StackError("REDIS_URL is set, so --redis-port has no Redis to start: drop one.")
        self._waiter = Waiter.from_settings(given, self._say)
        servers = Servers(
            self.home,
            given,
            durable=self.options.durable,
            addresses=self.addresses,
            redis_port=self.options.redis_port,
        )
        for name, setting in (("PostgreSQL", "DATABASE_URL"), ("Redis", "REDIS_URL")):
            is_external = given.get(setting)
            self._say(f"Using the {name} in {setting}" if is_external else f"Starting {name}")
        self._cleanup.callback(servers.stop)
        servers.start(self._wait_for_server)
        self.processes = {process.name: process for process in servers.processes}
        self.env = given | servers.settings | self._own_settings(given)

    def _wait_for_server(self, server: Process) -> None:
        self._waiter.wait(
            server.name, lambda: server.exit_code is not None or server.is_ready(), server
        )
        if server.exit_code is not None:
            raise server.failure()

    def _own_settings(self, given: Mapping[str, str]) -> dict[str, str]:
        settings = {
            name: given.get(name) or self.home.secret(GENERATED_SECRETS[name])
            for name in GENERATED_SECRETS
        }
        settings["INFERENCEFLOW_HOME"] = str(self.home.path)
        settings["DJANGO_SETTINGS_MODULE"] = "inferenceflow.settings"
        if self.addresses.is_shared:
            hosts = [given.get("ALLOWED_HOSTS"), *self.addresses.allowed_hosts]
            settings["ALLOWED_HOSTS"] = ",".join(filter(None, hosts))
        if self.flower_port:
            settings["FLOWER_URL"] = given.get("FLOWER_URL") or self.addresses.url(self.flower_port)
        return settings

    def _fit_to_gpus(self) -> None:
        """Fit the models to the GPUs. Needs the database, for registered context lengths."""
        has_gpus = any(worker.options.gpus for worker in chain(*self.assignment.values()))
        if has_gpus and self.options.engine == "vllm":
            from inferenceflow.stack.fitting import fit_to_gpus  # It loads the model hub's client.

            self.assignment = fit_to_gpus(self.options, self.env["DATABASE_URL"], self._say)

    def _start_services(self) -> None:
        home, env, addresses = self.home, self.env, self.addresses
        dispatcher, *others = control_plane(home, env)
        others.append(web(home, env, addresses, self.port))
        if self.flower_port:
            others.append(flower(home, env, addresses, self.flower_port))
        assignment = self.assignment
        self.workers = [gpu_worker(home, env, *each) for each in by_name(assignment).values()]
        self._preparation = Preparation(home, env, assignment, is_shared=addresses.is_shared)
        # These stop from last to first. The dispatcher goes late, to settle what workers finish.
        for group in ([dispatcher], others, [self._preparation, *self.workers]):
            self._cleanup.callback(stop_together, group)
        self._supervisor = Supervisor(self._say)
        for server in self.processes.values():
            self._supervisor.watch(server)
        self._supervisor.start()
        self._cleanup.callback(self._supervisor.stop)

        self._preparation.start()
        self._supervisor.watch(self._preparation, once=True)
        self._launch(self.workers)  # Early, since they are the slowest to start.
        names = ", ".join(model.name for model in assignment)
        what = f"the database and the files of {names}" if names else "the database"
        self._wait_for(what, self._preparation.is_ready, self._preparation, slow=True)
        self._launch([dispatcher, *others])

    def _launch(self, processes: Sequence[Process]) -> None:
        for process in processes:
            process.start()
            self.processes[process.name] = process
            self._supervisor.watch(process)

    def _wait_until_ready(self) -> None:
        for name, what in (("web", "the API"), ("flower", "Flower")):
            if process := self.processes.get(name):
                self._wait_for(what, process.is_ready, process)
        for model in list(self.assignment)[: 1 if self.options.pool else None]:
            self._wait_for_a_worker(model)
        self._supervisor.starting = False
        self._cleanup.callback(self.home.client_env.unlink, missing_ok=True)
        write_env(self.home.client_env, self.client_env)

    @property
    def client_env(self) -> Mapping[str, str]:
        return {"OPENAI_BASE_URL": self.base_url, "OPENAI_API_KEY": self.api_key}

    def _wait_for_a_worker(self, model: Model) -> None:
        if names := [worker.name for worker in self.assignment[model]]:
            self._wait_for(
                f"a worker to load {'a model' if self.options.pool else model.name}",
                lambda: any(map(self._preparation.worker_is_ready, names)),
                self.processes[names[0]],
                slow=True,
                note=", which can take a few minutes" * (self.options.engine == "vllm"),
            )

    def _wait_for(
        self,
        what: str,
        done: Callable[[], bool],
        process: Process,
        *,
        slow: bool = False,
        note: str = "",
    ) -> None:
        def done_unless_failed() -> bool:
            if self._preparation.exit_code:
                raise self._preparation.failure()
            self.check()
            return done()

        self._say(f"Waiting for {what}{note}")
        self._waiter.wait(what, done_unless_failed, process, slow=slow)
