"""The death of a server that a worker forwards to."""

import httpx

from experiments import tiny_model
from experiments.drill.scenario import Scenario
from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.services import PYTHON

_WORKER = "forwarder"
_SPEED = "240"


def kill_server(scenario: Scenario) -> None:
    """Add a worker with a server, and kill the server while it runs requests. The worker must give
    them back, and take more once the server is back, without a restart."""
    target, port = scenario.target, str(free_port())
    url = f"http://{LOOPBACK}:{port}"
    serve = [*PYTHON, "workers.engines.simulated_server", port, tiny_model.NAME, _SPEED]
    forward = [*PYTHON, "workers", f"--model={tiny_model.NAME}", f"--name={_WORKER}"]
    forward += ["--engine=server", f"--server-url={url}", "--slots=4"]
    holds_nothing = """SELECT 1 FROM scheduling_worker AS worker
        WHERE name = %s AND state = 'standby'
        AND NOT EXISTS (SELECT FROM scheduling_lease WHERE worker_id = worker.id)"""

    def server_is_busy() -> bool:
        scenario.reach_mid_run()
        try:
            metrics = httpx.get(f"{url}/metrics", trust_env=False).text
        except httpx.TransportError:
            return False
        return "num_requests_running 0" not in metrics

    with target.extra("server", serve) as server, target.extra(_WORKER, forward):
        target.wait("the server to run requests", server_is_busy)
        server.kill()
        target.wait("its worker to stand by", lambda: target.query(holds_nothing, _WORKER))
        server.start()
        target.wait("the server to run requests again", server_is_busy)
