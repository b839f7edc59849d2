"""docker/chart, as far as it can be checked without a cluster."""

import contextlib
import json
import re
import secrets
import subprocess
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import kubernetes_validate
import pytest
import yaml

from experiments.tiny_model import write_tiny_model
from inferenceflow.stack.conda import installed_programs
from inferenceflow.stack.ports import LOOPBACK
from inferenceflow.stack.redis import Redis
from tests.deployment.containers import ROOT, Containers
from tests.factories import CHAT_TEMPLATE
from tests.stacks import chat_line
from tests.system.running import Running
from tests.waiting import wait_until

CHART = ROOT / "docker/chart"
EVERYTHING = {
    "keda": {"enabled": True},
    "flower": {"enabled": True},
    "settings": {"MAX_FILE_BYTES": 2_000_000_000},
    "images": {"pullSecrets": [{"name": "registry"}]},
    "workers": [
        {"name": "small", "model": "a/small", "replicas": 3, "args": ["--slots", 4]},
        {"name": "large", "model": "a/large", "gpus": 4, "cacheClaim": "weights"},
    ],
}


def helm(*arguments, values):
    program = installed_programs("kubernetes-helm", advice="the tests need it") / "helm"
    command = [program, *arguments, CHART, "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), env={}, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stdout + done.stderr)
    return done.stdout


def render(values):
    """The chart's objects, by kind and component."""
    objects = filter(None, yaml.safe_load_all(helm("template", "flow", values=values)))
    return {(o["kind"], o["metadata"]["name"].removeprefix("flow-")): o for o in objects}


def containers_of(objects):
    owners = {name: o for (kind, name), o in objects.items() if kind in ("Deployment", "Job")}
    return {name: o["spec"]["template"]["spec"]["containers"][0] for name, o in owners.items()}


def documented_values():
    page = (ROOT / "docs/deployment.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(images:.*?)```", page, re.S)[1])


@pytest.mark.parametrize("values", [{}, EVERYTHING, documented_values()])
def test_the_chart_passes_the_linter_and_renders_valid_objects(values):
    helm("lint", "--strict", values=values)
    oldest = re.search(r"kubeVersion: \">=(\d+\.\d+)", (CHART / "Chart.yaml").read_text())[1]

    objects = render(values)

    assert {"migrate", "web", "dispatcher", "control", "beat"} < set(containers_of(objects))
    for each in objects.values():
        if not each["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(each, oldest, strict=True)


def test_keda_scales_each_models_deployment_from_zero_and_is_off_by_default():
    plain, objects = render({}), render(EVERYTHING)

    scaled = objects["ScaledObject", "worker-small"]["spec"]
    deployment, [trigger] = objects["Deployment", "worker-small"], scaled["triggers"]
    assert scaled["scaleTargetRef"] == {"name": deployment["metadata"]["name"]}
    assert (scaled["minReplicaCount"], scaled["maxReplicaCount"]) == (0, 3)
    assert "replicas" not in deployment["spec"]  # Or each upgrade would undo KEDA's choice.
    assert {type(value) for value in trigger["metadata"].values()} == {str}
    assert trigger["metadata"]["url"] == "http://flow-web.default.svc:8000/metrics"
    assert objects["Service", "web"]["spec"]["ports"][0]["port"] == 8000
    assert {kind for kind, _ in plain} == {"Deployment", "Job", "Service"}
    assert "AUTOSCALE_ENABLED" not in json.dumps(list(plain.values()))


def test_workers_get_their_gpus_and_none_of_the_control_planes_secrets():
    found = containers_of(render(EVERYTHING))

    small, large = found["worker-small"], found["worker-large"]
    assert {each["name"] for each in large["env"]} == {"WORKER_REDIS_URL", "HF_TOKEN", "LOG_FORMAT"}
    assert "envFrom" not in large | found["flower"]
    assert large["resources"] == {"limits": {"nvidia.com/gpu": 4}}
    assert large["args"][-2:] == ["--", "--tensor-parallel-size=4"]
    assert small["args"][-2:] == ["--slots", "4"]
    assert {"name": "MAX_FILE_BYTES", "value": "2000000000"} in found["web"]["env"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"workers": [{"name": "a"}]}, "needs a model"),
        ({"workers": [{"name": "a", "model": "m", "gpu": 2}]}, '"gpu" is not a key'),
        ({"workers": [{"name": "a", "model": model} for model in "xy"]}, "a name of its own"),
        ({"storage": {"claim": ""}}, "a bucket or a claim"),
    ],
)
def test_a_wrong_value_is_named(values, cause):
    with pytest.raises(ValueError, match=cause):
        render(values)


def environment_of(container, secret):
    env = dict(secret) if "envFrom" in container else {}
    for each in container["env"]:
        source = each.get("valueFrom", {}).get("secretKeyRef")
        if not source:
            env[each["name"]] = each["value"]
        elif not source.get("optional"):
            env[each["name"]] = secret[source["key"]]
    return env


@pytest.fixture
def containers(bucket, empty_database_url, tmp_path):
    worker = {"name": "tiny", "model": "tiny", "replicas": 2, "args": ["--engine=simulated"]}
    values = {"keda": {"enabled": True}, "flower": {"enabled": True}, "workers": [worker]}
    values["storage"] = {"bucket": bucket.env.pop("STORAGE_ROOT")}
    objects = render(values | {"settings": {"HTTPS_ONLY": False, "ALLOWED_HOSTS": LOOPBACK}})
    with Redis(tmp_path, logs=tmp_path) as redis:
        secret = {"DATABASE_URL": empty_database_url, **bucket.env}
        secret |= dict.fromkeys(["REDIS_URL", "WORKER_REDIS_URL"], redis.url)
        secret |= {
            k: secrets.token_hex(32) for k in ("SECRET_KEY", "METRICS_TOKEN", "FLOWER_PASSWORD")
        }
        services = {
            name: {
                "image": each["image"].partition(":")[0],
                "command": each["args"],
                "environment": environment_of(each, secret),
            }
            for name, each in containers_of(objects).items()
        }
        with contextlib.closing(Containers(services, tmp_path)) as them:
            them.objects, them.secret = objects, secret
            yield them


def passes_its_probes(containers, name):
    containers.check()
    container = containers_of(containers.objects)[name]
    [port] = [containers.local(str(each["containerPort"])) for each in container["ports"]]
    paths = [probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")]
    with contextlib.suppress(httpx.TransportError):
        return all(
            httpx.get(f"http://{LOOPBACK}:{port}{p}", trust_env=False).is_success for p in paths
        )
    return False


def desired_replicas(containers):
    """What KEDA would read, by the rendered trigger."""
    containers.check()
    [trigger] = containers.objects["ScaledObject", "worker-tiny"]["spec"]["triggers"]
    name = trigger["authenticationRef"]["name"].removeprefix("flow-")
    [token] = containers.objects["TriggerAuthentication", name]["spec"]["secretTargetRef"]
    url = urlsplit(containers.local(trigger["metadata"]["url"]))
    headers = {"Authorization": f"Bearer {containers.secret[token['key']]}", "Host": url.netloc}
    text = httpx.get(
        f"http://{LOOPBACK}:{url.port}{url.path}", headers=headers, trust_env=False, timeout=60
    ).text
    return float(text.partition(f"\n{trigger['metadata']['valueLocation']} ")[2].split()[0])


def test_the_commands_run_a_batch_on_a_worker_that_the_metric_asks_for(containers, tmp_path):
    (tmp_path / "tiny").mkdir()
    write_tiny_model(tmp_path / "tiny", CHAT_TEMPLATE)
    containers.run("migrate")
    for name in containers.services.keys() - {"migrate", "worker-tiny"}:
        containers.start(name)
    containers.run("web", "register_model", str(tmp_path / "tiny"))
    key = containers.run("web", "create_tenant", "acme", "--credit", "25").split()[-1]
    assert wait_until(lambda: all(passes_its_probes(containers, n) for n in ("web", "flower")), 300)
    url = f"http://{LOOPBACK}:{containers.ports['8000']}/v1"
    service = Running(SimpleNamespace(base_url=url, api_key=key))
    assert desired_replicas(containers) == 0

    batch = service.submit(chat_line(f"q{n}", model="tiny") for n in range(20))
    service.wait(batch, lambda b: "one is starting" in (b.inferenceflow["waiting_reason"] or ""))
    assert desired_replicas(containers) == 1
    containers.start("worker-tiny")

    batch = service.wait(batch)
    assert (batch.status, batch.request_counts.completed) == ("completed", 20)
    service.assert_billed_for_its_answers(batch)
    containers.check()
