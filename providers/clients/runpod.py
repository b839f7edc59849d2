"""RunPod's REST API, version 2."""

import re
from typing import Any
from urllib.parse import quote

import httpx

from providers.clients import fields
from providers.clients.base import Client, Launch
from providers.errors import ProviderError
from providers.offers import Lifecycle, Machine, Offer, Stock
from workers.nvidia import CUDA_VERSION

DEFAULT_URL = "https://api.runpod.io/v2"
PAGE_SIZE = 100  # RunPod rejects a page that is too large in bytes.

# The API quotes neither. These are RunPod's published rates for a container disk and for traffic.
DISK_MICRO_USD_PER_GB_MONTH = 100_000
TRAFFIC_MICRO_USD_PER_GB = 0

_STOCK = {"NONE": Stock.NONE, "LOW": Stock.LOW, "MEDIUM": Stock.AVAILABLE, "HIGH": Stock.AVAILABLE}
_STATES = {
    "PROVISIONING": Lifecycle.STARTING,
    "STARTING": Lifecycle.STARTING,
    "RUNNING": Lifecycle.RUNNING,
    "EXITED": Lifecycle.STOPPED,
    "ERROR": Lifecycle.FAILED,
    "TERMINATED": Lifecycle.GONE,
}


class RunPod(Client):
    name = "runpod"
    title = "RunPod"

    def offers(self) -> list[Offer]:
        return [*self._offers_in("community"), *self._offers_in("secure")]

    def machines(self) -> list[Machine]:
        found: dict[str, Machine] = {}
        query: dict[str, Any] = {"limit": PAGE_SIZE}
        for _ in self._pages():
            page = self._page_of_pods(query)
            found |= {pod.id: pod for pod in map(self._machine, self._rows(page.get("pods")))}
            paging = fields.mapping(page.get("pagination"))
            if not paging.get("hasNextPage"):
                break
            if paging.get("nextCursor") in (None, query.get("cursor")):
                raise self._malformed()
            query["cursor"] = str(paging["nextCursor"])
        return list(found.values())

    def _page_of_pods(self, query: dict[str, Any]) -> dict[str, Any]:
        """Reads one page. On HTTP 413, halves the limit in `query`, for later pages too."""
        while True:
            try:
                return self._read("/pods", params=query)
            except ProviderError as error:
                if error.status != httpx.codes.REQUEST_ENTITY_TOO_LARGE or query["limit"] == 1:
                    raise
                query["limit"] //= 2

    def machine(self, machine_id: str) -> Machine | None:
        """The pod, or None if it is missing or hidden from this key: RunPod does not say which."""
        try:
            pod = self._machine(self._read(_path(machine_id)))
        except ProviderError as error:
            if error.status == httpx.codes.NOT_FOUND:
                return None
            raise
        if pod.id != machine_id:
            raise self._malformed()
        return pod

    def create(self, launch: Launch) -> Machine:
        """Creates a pod. Never retried: with no idempotency key, a retry could rent another."""
        offer = launch.offer
        body = {
            "name": launch.name,
            "image": launch.image,
            "gpu": {"id": offer.gpu_name, "count": offer.gpu_count, "minCudaVersion": CUDA_VERSION},
            "cloud": str(offer.cloud).upper(),
            "disk": launch.disk_gb,
            "entrypoint": list(launch.command[:1]),
            "cmd": list(launch.command[1:]),
            "env": dict(launch.env),
            "ports": [],
        }
        if launch.registry:
            body["registry"] = launch.registry
        return self._machine(self._parse(self._send("POST", "/pods", json=body)))

    def delete(self, machine_id: str) -> None:
        """Asks RunPod to delete the pod. Only a later read shows whether it did."""
        reply = self._send("DELETE", _path(machine_id))
        if not reply.is_success and reply.status_code != httpx.codes.NOT_FOUND:
            self._parse(reply)

    def _describe_error(self, reply: httpx.Response) -> str:
        if reply.status_code == 400 and "no longer any instances available" in reply.text:
            return "has sold out of that GPU"
        return super()._describe_error(reply)

    def _offers_in(self, cloud: str) -> list[Offer]:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": cloud.upper(), "count": 1}
        query["minCudaVersion"] = CUDA_VERSION  # The worker cannot run on older drivers.
        gpus = self._rows(self._read("/catalog/gpus", params=query).get("gpus"))
        return [
            _offer(gpu, name, cloud)
            for gpu in gpus
            if (name := fields.text(gpu.get("id"))) and gpu.get(cloud) is not False
        ]

    def _machine(self, pod: dict[str, Any]) -> Machine:
        if not (pod_id := fields.text(pod.get("id"))):
            raise self._malformed()
        gpu = fields.mapping(pod.get("gpu"))
        return Machine(
            provider=self.name,
            id=pod_id,
            name=fields.text(pod.get("name")),
            state=_STATES.get(str(pod.get("status")), Lifecycle.UNKNOWN),
            gpu_name=fields.text(gpu.get("id")),
            gpu_count=fields.count(gpu.get("count")),
            disk_gb=fields.size(pod.get("disk")),
            region=fields.text(pod.get("dataCenterId")),
            hourly_micro_usd=fields.price(pod.get("cost")),
            created_at=fields.timestamp(pod.get("createdAt")),
        )


def _offer(gpu: dict[str, Any], name: str, cloud: str) -> Offer:
    centers = fields.mappings(gpu.get("dataCenters"))
    stocked = (center for center in centers if center.get("availability") != "NONE")
    return Offer(
        id=f"{RunPod.name}:{cloud}:{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}",
        provider=RunPod.name,
        gpu_name=name,
        gpu_count=1,
        vram_gb=fields.size(gpu.get("memory")),
        cloud=cloud,
        regions=tuple(filter(None, (fields.text(center.get("id")) for center in stocked))),
        stock=_STOCK.get(str(gpu.get("availability")), Stock.UNKNOWN),
        hourly_micro_usd=fields.price(fields.mapping(gpu.get("price")).get(cloud)),
        storage_micro_usd_per_gb_month=DISK_MICRO_USD_PER_GB_MONTH,
        download_micro_usd_per_gb=TRAFFIC_MICRO_USD_PER_GB,
        upload_micro_usd_per_gb=TRAFFIC_MICRO_USD_PER_GB,
    )


def _path(machine_id: str) -> str:
    return f"/pods/{quote(machine_id, safe='')}"
