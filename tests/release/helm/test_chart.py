"""What the rendered chart promises, with no server."""

import json
import re

import pytest

from helm.schema import SCHEMA_FILE, schema_text, setting_names
from tests.release.helm.tools import (
    CHART,
    EXTERNAL,
    OBSERVED,
    QWEN,
    SCALER,
    TEXT_ONLY,
    TRIAL,
    output,
    render,
    run,
    selects,
    template,
    with_values,
)
from tests.support.paths import ROOT

POLICIES = {"networkPolicy": {"enabled": True}}


def test_the_schema_is_that_of_todays_values_and_settings():
    assert SCHEMA_FILE.read_text() == schema_text(), "run `python -m helm.schema`"


def test_the_chart_is_the_packages_version_and_passes_lint():
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]

    assert render(EXTERNAL).container("worker")["image"] == f"remory:{version}"
    output(run("helm", "lint", "--strict", CHART, "--values", TRIAL))


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ([], "/redis/existingSecret"),
        ([{"redis": {"existingSecret": "redis"}}], "/s3/bucket"),
        ([TRIAL, EXTERNAL], "/s3/bucket"),
        ([TRIAL, {"workers": {"replicas": 3}}], "workers"),
        ([TRIAL, {"triton": {"cache": {"persistant": True}}}], "persistant"),
        ([TRIAL, {"triton": {"resources": {"limit": {"memory": "1Gi"}}}}], "limit"),
        ([TRIAL, {"worker": {"replicas": None}}], "replicas"),
        ([TRIAL, {"worker": {"concurrency": 0}}], "/worker/concurrency"),
        ([TRIAL, {"worker": {"settings": {"REMORY_KEEP_VERSION": 3}}}], "REMORY_KEEP_VERSION"),
        ([TRIAL, {"worker": {"settings": {"REMORY_DTYPE": "float16"}}}], "REMORY_DTYPE"),
        ([TRIAL, {"worker": {"settings": {"REMORY_SUMMARY_API_KEY": "plain"}}}], "REMORY_SUMMARY_API_KEY"),
        ([TRIAL, {"image": {"tag": "latest"}}], "/image/tag"),
        ([TRIAL, {"trial": {"redis": {"image": "redis"}}}], "/trial/redis/image"),
        ([TRIAL, {"gateway": {"ingress": {"enabled": True}}}], "/gateway/ingress/host"),
        ([TRIAL, {"keda": {"worker": {"enabled": True}}}], "/keda/prometheusUrl"),
        ([TRIAL, {"keda": SCALER | {"worker": {"enabled": True, "minReplicas": 9}}}], "keda.worker.minReplicas"),
        ([QWEN, EXTERNAL, {"triton": {"replicas": 2}}], "triton.cache.accessMode"),
        ([QWEN, EXTERNAL, {"triton": {"surge": True}}], "triton.cache.accessMode"),
        ([QWEN, EXTERNAL, OBSERVED], "triton.cache.accessMode"),
        ([QWEN, TEXT_ONLY, EXTERNAL], "model.checkpoint"),
        ([TEXT_ONLY, EXTERNAL, OBSERVED], "keda.triton.enabled"),
    ],
)
def test_a_wrong_or_missing_value_is_refused_by_name(layers, named):
    done = template(*layers)

    assert done.returncode == 1
    assert named in done.stderr


def test_every_variable_that_a_pod_gets_is_a_setting_of_the_code():
    secret = {"existingSecret": "secret"}
    address = secret | {"url": "http://vllm:8000/v1"}
    names = ("checkpoint", "checkpointRevision", "actor", "actorRevision", "embedder", "embedderRevision")
    rendered = render(
        {
            "model": dict.fromkeys(names, "x"),
            "redis": secret | {"sentinels": ["a:26379", "b:26379"], "sentinelPasswordKey": "sentinel"},
            "s3": secret
            | {"bucket": "b", "region": "r", "endpointUrl": "https://s3", "encryption": "aws:kms", "kmsKeyId": "k"},
            "triton": {"gpus": 2},
            "worker": {"summary": address | {"model": "m"}},
            "gateway": {"upstream": address},
        }
    )
    given = {name for pod in rendered.pods for name in rendered.variables(pod) if name.startswith("REMORY_")}
    given |= render(TEXT_ONLY, EXTERNAL).variables("worker").keys()

    assert given <= setting_names()
    # And no setting is out of reach, but for the one that a mounted file replaces.
    schema = json.loads(SCHEMA_FILE.read_text())["properties"]
    free = {
        name
        for part in ("triton", "worker", "gateway")
        for name in schema[part]["properties"]["settings"]["properties"]
    }
    assert setting_names() - given - free == {"REMORY_API_KEYS"}


def test_the_text_only_profile_has_no_triton_and_no_gpu_whatever_is_switched_on():
    switches = {name: {"enabled": True} for name in ("alerts", "dashboard", "networkPolicy", "podDisruptionBudget")}

    rendered = render(TEXT_ONLY, EXTERNAL, switches, {"triton": {"cache": {"persistent": True}}})

    text = json.dumps(rendered)
    assert rendered.pods.keys() == {"worker", "sweeper", "gateway", "test"}
    assert [each["metadata"]["name"] for each in rendered if "triton" in each["metadata"]["name"]] == []
    assert [word for word in ("nvidia", "remory_engine_", "RemoryEngine", "REMORY_TRITON") if word in text] == []
    assert "remory_queue_depth" in text


def test_without_an_engine_the_workers_load_the_tokenizer_and_the_proxy_asks_for_text():
    model = {"actor": "example/model", "actorRevision": "abc", "hubToken": {"existingSecret": "hub"}}

    rendered = render(TEXT_ONLY, EXTERNAL, {"model": model})

    worker, gateway = rendered.variables("worker"), rendered.variables("gateway")
    assert [worker[f"REMORY_{name}"] for name in ("WITHOUT_ENGINE", "ACTOR", "ACTOR_REVISION")] == [
        "true",
        "example/model",
        "abc",
    ]
    assert worker["HF_TOKEN"]["secretKeyRef"]["name"] == "hub"
    assert (gateway["REMORY_PROXY_TEXT_ONLY"], gateway["REMORY_PROXY_FIND_SESSIONS"]) == ("true", "true")


def test_values_that_are_reused_from_an_earlier_chart_keep_triton():
    switches = {"podDisruptionBudget": {"enabled": True}}

    assert render(EXTERNAL, switches, {"withoutEngine": None}).pods["triton"] == render(EXTERNAL).pods["triton"]


def test_settings_of_any_type_arrive_as_the_code_reads_them(tmp_path):
    (tmp_path / "values.yaml").write_text(
        "worker:\n  drainSeconds: 2000000\n  settings:\n    REMORY_QUEUE_LIMIT: 10000000\n"
        "    REMORY_COLLECT_ORPHANS: false\n    REMORY_SWEEP_INTERVAL_S: 0\n    REMORY_ENGINE_WAIT_S: 0.5\n"
        '    REMORY_SUMMARY_EXTRA_BODY: {stop: ["a: \\"b\\""]}\n'
    )

    variables = render(TRIAL, tmp_path / "values.yaml").variables("worker")

    names = ("DRAIN_TIMEOUT_S", "QUEUE_LIMIT", "COLLECT_ORPHANS", "SWEEP_INTERVAL_S", "ENGINE_WAIT_S")
    assert [variables[f"REMORY_{name}"] for name in names] == ["2000000", "10000000", "false", "0", "0.5"]
    assert json.loads(variables["REMORY_SUMMARY_EXTRA_BODY"]) == {"stop": ['a: "b"']}


@pytest.mark.parametrize(
    ("change", "rolled"),
    [
        ({"model": {"checkpointRevision": "b" * 40}}, {"triton"}),
        ({"worker": {"settings": {"REMORY_KEEP_VERSIONS": 3}}}, {"worker", "sweeper"}),
        ({"s3": {"bucket": "other"}}, {"worker", "sweeper", "gateway"}),
        ({"gateway": {"upstream": {"url": "http://vllm:8000/v1"}}}, {"gateway"}),
        ({"image": {"tritonTag": "0.2.0"}}, {"triton"}),
        ({"worker": {"replicas": 5}}, set()),
    ],
)
def test_a_change_rolls_the_pods_that_it_concerns_and_no_others(change, rolled):
    before, after = render(QWEN, EXTERNAL).pods, render(QWEN, EXTERNAL, change).pods

    assert {name for name in before.keys() - {"test"} if before[name] != after[name]} == rolled


def test_an_extra_variable_replaces_the_charts_own():
    own = {"name": "HF_HOME", "value": "/mirror"}

    variables = render(EXTERNAL, {"triton": {"extraEnv": [own]}}).container("triton")["env"]

    assert [each for each in variables if each["name"] == "HF_HOME"] == [own]


def test_no_two_installs_share_a_password():
    first, second = (
        {value for secret in render(TRIAL).all("Secret").values() for value in secret["data"].values()} for _ in "12"
    )

    assert first
    assert first.isdisjoint(second)


def test_each_pod_holds_only_the_secrets_that_it_needs():
    address = {"url": "http://vllm:8000/v1"}
    rendered = render(
        EXTERNAL,
        {"s3": {"existingSecret": "s3"}, "model": {"hubToken": {"existingSecret": "hub"}}},
        {"worker": {"summary": address | {"existingSecret": "summary"}}},
        {"gateway": {"apiKeys": {"existingSecret": "keys"}, "upstream": address | {"existingSecret": "upstream"}}},
    )

    held = {
        name: set(re.findall(r'(?:"secretKeyRef": {"name"|"secretName"): "(\w+)"', json.dumps(pod)))
        for name, pod in rendered.pods.items()
    }

    assert held == {
        "triton": {"hub"},
        "worker": {"redis", "s3", "summary"},
        "sweeper": {"redis", "s3"},
        "test": {"redis", "s3"},
        "gateway": {"redis", "s3", "keys", "upstream"},
    }
    assert not rendered.all("Secret")
    assert "serviceAccountName" not in rendered.pods["triton"]["spec"]


def test_the_released_checkpoint_is_pinned_and_gets_its_gpus():
    rendered = render(QWEN, EXTERNAL, {"triton": {"gpus": 2}})
    variables = rendered.variables("triton")

    row = f"| `{variables['REMORY_CHECKPOINT']}` | `{variables['REMORY_CHECKPOINT_REVISION']}` |"
    assert row in (ROOT / "docs" / "configuration.md").read_text()
    assert rendered.container("triton")["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert (variables["REMORY_DEVICE"], variables["REMORY_DEVICE_MAP"]) == ("cuda:0", "auto")
    assert "nvidia.com/gpu" not in render(TRIAL).container("triton")["resources"]["limits"]


def test_qwens_gateway_has_memory_for_its_cache_of_soft_tokens():
    rendered = render(QWEN, EXTERNAL)
    requested = int(rendered.container("gateway")["resources"]["requests"]["memory"].removesuffix("Gi")) * 2**30

    assert 30 * 56e6 < int(rendered.variables("gateway")["REMORY_PROXY_CACHE_BYTES"]) < requested - 1e9


def test_qwen_is_asked_not_to_think_in_summaries_and_research():
    assert render(QWEN, EXTERNAL).variables("worker")["REMORY_SUMMARY_THINKING"] == "false"


@pytest.mark.parametrize(("profile", "sends_soft_tokens"), [(QWEN, True), (TEXT_ONLY, False)])
def test_the_notes_name_the_flag_that_vllm_needs_for_soft_tokens(profile, sends_soft_tokens):
    values = with_values([profile, EXTERNAL, {"gateway": {"upstream": {"url": "http://vllm:8000/v1"}}}])

    printed = output(run("helm", "install", "r", CHART, "--dry-run=client", *values))

    _, _, notes = printed.partition("NOTES:")
    assert ("--enable-prompt-embeds" in notes) == sends_soft_tokens


def test_an_upgrade_needs_no_spare_gpu_and_jobs_outwait_it_and_its_rollback():
    rendered = render(QWEN, EXTERNAL, {"triton": {"startupSeconds": 5000}})
    probe = rendered.container("triton")["startupProbe"]
    start_s = probe["periodSeconds"] * probe["failureThreshold"]
    stop_s = rendered.pods["triton"]["spec"]["terminationGracePeriodSeconds"]
    deployment, worker = rendered.all("Deployment")["triton"]["spec"], rendered.variables("worker")

    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert start_s >= 5000
    assert deployment["progressDeadlineSeconds"] > stop_s + start_s
    assert int(worker["REMORY_ENGINE_WAIT_S"]) > 2 * (stop_s + start_s)
    assert int(worker["REMORY_DRAIN_TIMEOUT_S"]) < rendered.pods["worker"]["spec"]["terminationGracePeriodSeconds"]


def test_workers_are_given_every_triton_replica():
    rendered = render(EXTERNAL)
    service = rendered.all("Service")["triton"]

    assert service["spec"]["clusterIP"] == "None"
    assert rendered.variables("worker")["REMORY_TRITON_URL"] == f"dns:///{service['metadata']['name']}:8001"


def test_an_upgrade_does_not_undo_the_autoscalers_work():
    rendered = render(EXTERNAL, OBSERVED)
    scaled = {each["spec"]["scaleTargetRef"]["name"] for each in rendered.all("ScaledObject").values()}

    assert scaled == {"r-remory-worker", "r-remory-triton"}
    for each in rendered.all("Deployment").values():
        assert ("replicas" in each["spec"]) == (each["metadata"]["name"] not in scaled)


def callers(rendered, component, port):
    """Among the release's pods, another release's worker, and a pod in the namespace `monitoring`."""
    pods = {name: ("agents", pod["metadata"]["labels"]) for name, pod in rendered.pods.items()}
    pods["stranger"] = ("agents", pods["worker"][1] | {"app.kubernetes.io/instance": "other"})
    pods["prometheus"] = ("monitoring", {})
    policy = rendered.all("NetworkPolicy")[component]["spec"]
    assert selects(policy["podSelector"], pods[component][1])

    def admits(peer, namespace, labels):
        namespaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "agents"}})
        is_there = selects(namespaces, {"kubernetes.io/metadata.name": namespace})
        return is_there and selects(peer.get("podSelector", {}), labels)

    rules = [rule for rule in policy["ingress"] if {"port": port} in rule["ports"]]
    return {
        name
        for name, place in pods.items()
        for rule in rules
        if not rule.get("from") or any(admits(peer, *place) for peer in rule["from"])
    }


def test_only_workers_reach_triton():
    rendered = render(TRIAL, POLICIES)

    assert callers(rendered, "triton", "grpc") == {"worker"}
    assert "--http-address=127.0.0.1" in rendered.container("triton")["args"]
    for component in ("triton", "worker", "sweeper"):
        assert callers(rendered, component, "metrics") == {"prometheus"}
    for component in ("redis", "s3"):
        assert callers(rendered, component, component) == {"worker", "sweeper", "gateway", "test"}
    assert "stranger" in callers(rendered, "gateway", "http")


@pytest.mark.parametrize("asks", [False, True])
def test_the_gateway_is_shown_the_way_to_triton_only_on_request(asks):
    rendered = render(TRIAL, POLICIES, {"gateway": {"asksEngine": asks}})

    names = [variable["name"] for variable in rendered.container("gateway")["env"]]
    assert ("REMORY_TRITON_URL" in names) == ("gateway" in callers(rendered, "triton", "grpc")) == asks


def test_an_empty_list_of_scrapers_admits_nobody():
    peers = {"metricsFrom": [], "gatewayFrom": [{"podSelector": {"matchLabels": {"app": "agent"}}}]}
    rendered = render(TRIAL, POLICIES, {"networkPolicy": peers})

    assert callers(rendered, "triton", "metrics") == callers(rendered, "worker", "metrics") == set()
    assert callers(rendered, "gateway", "http") == {"test"}


def test_the_manual_explains_every_alert():
    (group,) = render(TRIAL, OBSERVED).all("PrometheusRule")["alerts"]["spec"]["groups"]
    explained = re.findall(r"^\| `(Remory\w+)`", (ROOT / "docs" / "operations.md").read_text(), re.MULTILINE)

    assert explained == [rule["alert"] for rule in group["rules"]]
