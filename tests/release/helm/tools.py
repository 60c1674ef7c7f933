"""The programs that these tests fetch from conda-forge, and the chart as helm renders it."""

import json
import os
import socket
import subprocess
from functools import cache
from tempfile import TemporaryDirectory

import yaml

from remory.local import programs
from remory.settings import LocalSettings
from tests.support.paths import ROOT

CHART = ROOT / "helm" / "remory"
HOST = "127.0.0.1"
TRIAL, QWEN = CHART / "values-trial.yaml", CHART / "values-qwen3.8-27b.yaml"
TEXT_ONLY = CHART / "values-text-only.yaml"
EXTERNAL = {"redis": {"existingSecret": "redis"}, "s3": {"bucket": "memories"}}
SCALER = {"prometheusUrl": "http://prometheus.monitoring:9090"}
OBSERVED = {
    "keda": SCALER | {"worker": {"enabled": True}, "triton": {"enabled": True}},
    **{switch: {"enabled": True} for switch in ("serviceMonitor", "alerts", "dashboard")},
}

_PACKAGES = {
    "helm": "kubernetes-helm=4",
    "kubectl": "kubernetes-client=1.34",
    "kube-apiserver": "kubernetes-server=1.34",
    "etcd": "etcd",
    "prometheus": "prometheus",
    "docker-compose": "docker-compose",
    "redis-server": "redis-server=8",
    "minio": "minio-server",
}


@cache
def program(name):
    return programs.fetch(name, _PACKAGES[name], LocalSettings().cache, print)


def run(name, *words, stdin=None, environment=None):
    """Nothing of the user's is inherited, so no cluster or daemon of theirs can be reached."""
    command = [str(word) for word in (program(name), *words)]
    with TemporaryDirectory() as home:
        variables = {"PATH": os.defpath, "HOME": home, "KUBECONFIG": os.devnull} | (environment or {})
        return subprocess.run(command, input=stdin, env=variables, capture_output=True, text=True, timeout=300)


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def with_values(layers):
    """helm's flags for layers that are each a file or a dict."""
    for layer in layers:
        yield from ("--set-json", json.dumps(layer)) if isinstance(layer, dict) else ("--values", layer)


def template(*layers, release="r", namespace="agents"):
    return run("helm", "template", release, CHART, "--namespace", namespace, *with_values(layers))


def render(*layers, **names):
    return Rendered(filter(None, yaml.load_all(output(template(*layers, **names)), yaml.CSafeLoader)))


class Rendered(list):
    def all(self, kind):
        """By component."""
        return {
            each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in self if each["kind"] == kind
        }

    @property
    def pods(self):
        return {name: each["spec"]["template"] for name, each in self.all("Deployment").items()} | self.all("Pod")

    def container(self, component):
        (container,) = self.pods[component]["spec"]["containers"]
        return container

    def variables(self, component):
        return {each["name"]: each.get("value", each.get("valueFrom")) for each in self.container(component)["env"]}


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]
