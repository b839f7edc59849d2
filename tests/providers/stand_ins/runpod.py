import copy
import itertools
import os
import subprocess
import sys
from datetime import UTC, datetime

from tests.providers.stand_ins.server import Reply, StandIn

RTX_4090 = "runpod:community:nvidia-geforce-rtx-4090"
GPUS = {  # VRAM, and the price in each cloud that has it.
    "NVIDIA GeForce RTX 4090": (24, {"community": 0.37, "secure": 0.71}),
    "NVIDIA GeForce RTX 3070": (8, {"community": 0.13}),
    "NVIDIA H100 80GB HBM3": (80, {"secure": 2.99}),
}
_POD_FIELDS = {"name", "image", "gpu", "cloud", "disk", "env", "cmd", "entrypoint", "args", "ports"}
_POD_FIELDS |= {"registry"}
_INHERITED = ("PATH", "PYTHONPATH", "HOME", "HF_HOME", "HF_ENDPOINT", "SSL_CERT_FILE")


def problem(status, detail):
    return Reply(status, {"title": "Error", "status": status, "detail": detail})


class RunPod(StandIn):
    PREFIX = "/v2"
    GUARD_KEY = "guard-key-that-must-stay-secret"
    OTHER_ACCOUNTS_KEY = "key-of-another-account"

    def __init__(self):
        super().__init__()
        self._ids = itertools.count(1)
        self._workers, self._worker_setup = {}, None
        self.reset()

    def reset(self):
        self.pods, self.created, self.deleted = {}, [], []
        self.calls, self.faults = [], []
        self.stock = {"COMMUNITY": "LOW", "SECURE": "HIGH"}
        self.page_size = 1000
        self.stale_list = None

    def close(self):
        super().close()
        for pod_id in list(self._workers):
            self._stop_worker(pod_id)

    def run_workers(self, *arguments, env=None):
        """From now on, each new pod runs its command here, with these arguments added."""
        self._worker_setup = (arguments, env or {})

    def freeze_list(self):
        """The list shows today's pods until `stale_list` is None again."""
        self.stale_list = copy.deepcopy(self.pods)

    def add_pod(self, name, **fields):
        pod = {
            "id": f"pod{next(self._ids):06}",
            "name": name,
            "status": "RUNNING",
            "gpu": {"id": "NVIDIA GeForce RTX 4090", "count": 1},
            "cost": 0.37,
            "disk": 80,
            "env": {"PASSWORD": "a-secret-of-the-pod"},
            "dataCenterId": None,
            "createdAt": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
        } | fields
        self.pods[pod["id"]] = pod
        return pod

    def answer(self, call):
        if call.key not in (self.KEY, self.GUARD_KEY, self.OTHER_ACCOUNTS_KEY):
            return problem(401, f"Unknown key {call.key}")
        is_ours = call.key != self.OTHER_ACCOUNTS_KEY
        match call.method, call.path.split("/")[1:]:
            case "GET", ["catalog", "gpus"]:
                return self._catalog(call.query)
            case "GET", ["pods"]:
                shown = self.pods if self.stale_list is None else self.stale_list
                return self._list(shown if is_ours else {}, call.query)
            case "POST", ["pods"]:
                return self._create(call.body)
            case "GET", ["pods", pod_id] if is_ours and pod_id in self.pods:
                return Reply(200, self.pods[pod_id])
            case "DELETE", ["pods", pod_id] if is_ours and pod_id in self.pods:
                self.deleted.append(self.pods.pop(pod_id))
                self._stop_worker(pod_id)
                return Reply(204)
        return problem(404, "Not found")

    def _catalog(self, query):
        if ("include" in query) != ("product" in query):
            return problem(400, "include and product go together")
        stock = self.stock[query.get("cloud", "SECURE")]
        centers = {"dataCenters": [{"id": "EU-RO-1", "availability": stock}]}
        gpus = [
            {
                "id": name,
                "memory": vram,
                "secure": "secure" in prices,
                "community": "community" in prices,
                "price": {"secure": 0, "community": 0} | prices,
                "maxCount": {"secure": 8, "community": 6},
                "availability": stock,
            }
            | ({} if stock == "NONE" else centers)
            for name, (vram, prices) in GPUS.items()
        ]
        return Reply(200, {"gpus": gpus})

    def _list(self, pods, query):
        later = [i for i in sorted(pods, reverse=True) if i < query.get("cursor", "~")]
        page = later[: min(int(query.get("limit", 1000)), self.page_size)]
        has_more = len(later) > len(page)
        paging = {"hasNextPage": has_more, "nextCursor": page[-1] if has_more else None}
        return Reply(200, {"pods": [pods[i] for i in page], "pagination": paging})

    def _create(self, body):
        if not {"name", "image", "gpu"} <= set(body) <= _POD_FIELDS:
            return problem(422, f"Bad fields in {body}")
        cloud = body.get("cloud", "SECURE")
        price = GPUS[body["gpu"]["id"]][1].get(cloud.lower())
        if not price or self.stock[cloud] == "NONE":
            return problem(400, "There are no longer any instances available with these specs.")
        pod = self.add_pod(**body, cost=price * body["gpu"]["count"])
        self.created.append(pod)
        if self._worker_setup:
            self._start_worker(pod, *self._worker_setup)
        return Reply(201, pod | {"status": "PROVISIONING"})

    def _start_worker(self, pod, arguments, env):
        """It gets none of the control plane's settings but those in the pod's `env`."""
        command = [*pod["entrypoint"], *pod["cmd"]]
        end = command.index("--") if "--" in command else len(command)
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._workers[pod["id"]] = subprocess.Popen(
            [sys.executable, "-m", *command[:end], *arguments, *command[end:]],
            env={**inherited, "INFERENCEFLOW_HOME": os.devnull, **env, **pod["env"]},
            stdin=subprocess.DEVNULL,
        )

    def _stop_worker(self, pod_id):
        if worker := self._workers.pop(pod_id, None):
            worker.kill()
            worker.wait()
