from tests.providers.stand_ins.server import Reply, StandIn


def vast_offer(offer_id, **fields):
    return {
        "id": offer_id,
        "gpu_name": "RTX 4090",
        "num_gpus": 1,
        "gpu_ram": 24564,
        "compute_cap": 890,
        "cpu_cores": None,
        "disk_space": 310.5,
        "dph_base": 0.32,
        "storage_cost": 0.18,
        "storage_total_cost": 0.02,
        "dph_total": 0.34,
        "inet_up_cost": 0.004,
        "inet_down_cost": 0.003,
        "reliability": 0.994,
        "rentable": True,
        "rented": False,
        "geolocation": "Sweden, SE",
    } | fields


def lambda_type(name, gpu, cents, gpus=1):
    return {
        "name": name,
        "description": f"{gpus}x {gpu}",
        "gpu_description": gpu,
        "price_cents_per_hour": cents,
        "specs": {"vcpus": 30, "memory_gib": 200, "storage_gib": 1400, "gpus": gpus},
    }


class Vast(StandIn):
    def __init__(self):
        super().__init__()
        self.offers = [vast_offer(7100042), vast_offer(7100043, dph_base=0.2, inet_up_cost=None)]
        self.instances = []

    def answer(self, call):
        if call.key != self.KEY:
            return Reply(404, {"success": False, "error": "auth_error", "msg": call.key})
        if (call.method, call.path) == ("POST", "/api/v0/bundles/"):
            return Reply(200, {"offers": self.offers[: call.body["limit"]]})
        if (call.method, call.path) == ("GET", "/api/v1/instances/"):
            start = int(call.query.get("after_token", 0))
            end = start + min(25, int(call.query["limit"]))
            token = str(end) if end < len(self.instances) else None
            return Reply(200, {"instances": self.instances[start:end], "next_token": token})
        return Reply(404, {"msg": "Not found"})


class Lambda(StandIn):
    PREFIX = "/api/v1"

    def __init__(self):
        super().__init__()
        self.types = [
            (lambda_type("gpu_1x_a10", "A10 (24 GB PCIe)", 91), ["us-east-1"]),
            (lambda_type("gpu_8x_h100_sxm5", "H100 (80 GB SXM5)", 2392, gpus=8), []),
        ]
        self.instances = []

    def answer(self, call):
        if call.key != self.KEY:
            return Reply(401, {"error": {"code": "global/invalid-api-key", "message": call.key}})
        if (call.method, call.path) == ("GET", "/instance-types"):
            types = {
                kind["name"]: {
                    "instance_type": kind,
                    "regions_with_capacity_available": [{"name": name} for name in regions],
                }
                for kind, regions in self.types
            }
            return Reply(200, {"data": types})
        if (call.method, call.path) == ("GET", "/instances"):
            return Reply(200, {"data": self.instances})
        return Reply(404, {"error": {"code": "global/not-found", "message": "Not found"}})
