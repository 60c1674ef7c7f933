"""Each profile and switch against a real API server."""

import pytest

from tests.release.helm.cluster import running_cluster
from tests.release.helm.tools import EXTERNAL, OBSERVED, QWEN, SCALER, TEXT_ONLY, TRIAL, output

ON = {"enabled": True}
INGRESS = ON | {"host": "remory.example.com", "className": "nginx", "tlsSecret": "tls", "annotations": {"a/b": "32m"}}
ZONED = {"matchExpressions": [{"key": "topology.kubernetes.io/zone", "operator": "Exists"}]}
PLACED = {
    "nodeSelector": {"pool": "a"},
    "tolerations": [{"key": "pool", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [ZONED]}}},
    "priorityClassName": "system-cluster-critical",
    "podLabels": {"azure.workload.identity/use": "true"},
    "podAnnotations": {"a/b": "c"},
    "extraEnv": [{"name": "AWS_CA_BUNDLE", "value": "/etc/trust/ca.crt"}],
    "extraVolumes": [{"name": "trust", "configMap": {"name": "trust"}}],
    "extraVolumeMounts": [{"name": "trust", "mountPath": "/etc/trust"}],
}
EVERYTHING = OBSERVED | {"networkPolicy": ON, "podDisruptionBudget": ON, "gateway": {"ingress": INGRESS}}

# The layers of values, and a kind of object that they must bring.
CASES = {
    "trial": ([TRIAL], "persistentvolumeclaims"),
    "qwen": ([QWEN, EXTERNAL], "persistentvolumeclaims"),
    "text-only": ([TEXT_ONLY, EXTERNAL, {"alerts": ON, "networkPolicy": ON}], "prometheusrules"),
    "ingress": ([EXTERNAL, {"gateway": {"ingress": INGRESS}}], "ingresses"),
    "keda-worker": ([EXTERNAL, {"keda": SCALER | {"worker": ON | {"minReplicas": 0}}}], "scaledobjects"),
    "keda-triton": ([EXTERNAL, {"keda": SCALER | {"triton": ON}}], "scaledobjects"),
    "disruption": ([EXTERNAL, {"podDisruptionBudget": ON}], "poddisruptionbudgets"),
    "network": ([EXTERNAL, {"networkPolicy": ON}], "networkpolicies"),
    "monitor": ([EXTERNAL, {"serviceMonitor": ON | {"labels": {"release": "x"}}}], "servicemonitors"),
    "alerts": ([EXTERNAL, {"alerts": ON | {"labels": {"release": "x"}}}], "prometheusrules"),
    "dashboard": ([EXTERNAL, {"dashboard": ON}], "configmaps"),
    "everything": ([TRIAL, EVERYTHING], "networkpolicies"),
    "no-gateway": (
        [
            EXTERNAL,
            EVERYTHING | {"gateway": {"enabled": False}, "serviceAccount": {"create": False}},
            {"triton": {"cache": {"existingClaim": "models"}}},
        ],
        "prometheusrules",
    ),
    "customised": (
        [
            QWEN,
            EXTERNAL,
            dict.fromkeys(("triton", "worker", "gateway"), PLACED),
            {
                "image": {"registry": "registry.example.com/agents/", "pullSecrets": ["pull"]},
                "serviceAccount": {"name": "memories", "annotations": {"eks.amazonaws.com/role-arn": "arn"}},
                "triton": {"gpus": 2, "replicas": 3, "surge": True, "cache": {"accessMode": "ReadWriteMany"}},
                "gateway": {"service": {"type": "LoadBalancer", "port": 8443, "annotations": {"a/b": "c"}}},
            },
        ],
        "serviceaccounts",
    ),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace()


def state(cluster, namespace):
    """Each Deployment's pod, and what the generated Secrets hold."""
    found = cluster.get(namespace, "deployments,secrets").values()
    pods = {each["metadata"]["name"]: each["spec"]["template"] for each in found if each["kind"] == "Deployment"}
    return pods, [each["data"] for each in found if each.get("type") == "Opaque"]


@pytest.mark.parametrize(("layers", "kind"), CASES.values(), ids=CASES)
def test_it_passes_the_gate_installs_upgrades_and_rolls_back(cluster, namespace, layers, kind):
    output(cluster.gate(namespace, *layers))

    notes = cluster.deploy("install", namespace, *layers)
    pods, passwords = state(cluster, namespace)
    assert cluster.get(namespace, kind)
    assert f"helm --namespace {namespace} test r" in notes

    cluster.deploy("upgrade", namespace, *layers, {"model": {"actor": "example/next"}})
    upgraded, kept = state(cluster, namespace)
    loads_the_actor = "r-remory-worker" if TEXT_ONLY in layers else "r-remory-triton"
    assert [name for name in pods if pods[name] != upgraded[name]] == [loads_the_actor]
    assert kept == passwords

    cluster.helm(namespace, "rollback", "r")
    assert state(cluster, namespace) == (pods, passwords)


def test_every_switch_can_be_turned_on_and_off_in_a_running_release(cluster, namespace):
    kinds = "scaledobjects,servicemonitors,prometheusrules,networkpolicies,poddisruptionbudgets,ingresses"
    cluster.deploy("install", namespace, TRIAL)

    cluster.deploy("upgrade", namespace, TRIAL, EVERYTHING, {"triton": {"surge": True}})
    assert cluster.get(namespace, kinds)

    cluster.deploy("upgrade", namespace, TRIAL)
    assert not cluster.get(namespace, kinds)


def test_an_installed_release_can_grow_to_replicas_that_share_a_cache(cluster, namespace):
    cluster.deploy("install", namespace, QWEN, EXTERNAL)

    shared = {"triton": {"replicas": 2, "cache": {"accessMode": "ReadWriteMany"}}}
    cluster.deploy("upgrade", namespace, QWEN, EXTERNAL, shared)

    claims = {each["metadata"]["name"]: each["spec"] for each in cluster.get(namespace, "pvc").values()}
    (cache,) = (
        each for each in state(cluster, namespace)[0]["r-remory-triton"]["spec"]["volumes"] if each["name"] == "cache"
    )
    assert claims[cache["persistentVolumeClaim"]["claimName"]]["accessModes"] == ["ReadWriteMany"]


@pytest.mark.parametrize("release", ["remory", "team.a", "x" * 53])
def test_any_release_name_gives_valid_names(cluster, namespace, release):
    output(cluster.gate(namespace, TRIAL, EVERYTHING, release=release))


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"podSecurityContext": {"runAsUser": 0}}, "restricted"),
        ({"worker": {"resources": {"requests": {"memory": "64Gi"}}}}, "memory limit"),
        ({"worker": {"tolerations": [{"operater": "Exists"}]}}, "operater"),
    ],
)
def test_the_gate_refuses_what_lint_would_pass(cluster, namespace, fault, named):
    done = cluster.gate(namespace, TRIAL, fault)

    assert done.returncode == 1
    assert named in done.stderr
