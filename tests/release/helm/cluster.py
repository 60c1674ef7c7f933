"""A real Kubernetes API server on loopback. It has no nodes, so it judges objects and runs none."""

import json
import secrets
from contextlib import contextmanager
from pathlib import Path

import trustme

from remory.local import processes
from tests.release.helm.tools import CHART, HOST, free_port, output, program, run, template, with_values
from tests.support.stack import wait_until


class Cluster:
    def __init__(self, folder):
        self._environment = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubectl(self, *words, stdin=None):
        return run("kubectl", *words, stdin=stdin, environment=self._environment)

    def helm(self, namespace, *words):
        return output(run("helm", "--namespace", namespace, *words, environment=self._environment))

    def new_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        output(self.kubectl("create", "--filename=-", stdin=json.dumps(namespace)))
        return name

    def gate(self, namespace, *layers, release="r"):
        """`helm lint` and `helm install --dry-run=server` pass charts that this refuses."""
        manifest = output(template(*layers, release=release, namespace=namespace))
        strictly = ("--dry-run=server", "--warnings-as-errors")
        return self.kubectl("apply", "--namespace", namespace, *strictly, "--filename=-", stdin=manifest)

    def deploy(self, verb, namespace, *layers):
        return self.helm(namespace, verb, "r", CHART, *with_values(layers))

    def get(self, namespace, kind):
        found = json.loads(output(self.kubectl("get", kind, "--namespace", namespace, "--output=json")))
        return {each["metadata"]["name"]: each for each in found["items"]}


@contextmanager
def running_cluster(folder):
    cluster, labels, children = Cluster(folder), [], []
    try:
        for name, options in _configure(folder).items():
            labels.insert(0, f"{folder}:{name}")
            command = [program(name), *(f"--{option}={value}" for option, value in options.items())]
            children.append(processes.spawn(labels[0], command, {}, folder / f"{name}.log"))

        def is_ready():
            assert all(child.poll() is None for child in children), f"a server exited; its log is in {folder}"
            return cluster.kubectl("get", "--raw", "/readyz").returncode == 0

        wait_until(is_ready)
        definitions = ("--filename", Path(__file__).with_name("definitions.yaml"))
        output(cluster.kubectl("create", *definitions))
        output(cluster.kubectl("wait", "--for=condition=Established", *definitions))
        yield cluster
    finally:
        processes.stop(labels, grace_s=0)


def _configure(folder):
    """Writes the credentials, and returns each server's options."""
    authority, token = trustme.CA(), secrets.token_hex(16)
    issued, port = authority.issue_cert(HOST), free_port()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    issued.cert_chain_pems[0].write_to_path(folder / "server.crt")
    issued.private_key_pem.write_to_path(folder / "server.key")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    address = {"server": f"https://{HOST}:{port}", "certificate-authority": str(folder / "ca.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "local", "cluster": address}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "current-context": "local",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    clients, peers = (f"http://{HOST}:{free_port()}" for _ in range(2))
    return {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
        },
        "kube-apiserver": {
            "etcd-servers": clients,
            "bind-address": HOST,
            "advertise-address": HOST,
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": folder / "server.crt",
            "tls-private-key-file": folder / "server.key",
            "service-cluster-ip-range": "10.96.0.0/16",
            "service-account-issuer": address["server"],
            "service-account-key-file": folder / "server.key",
            "service-account-signing-key-file": folder / "server.key",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "disable-admission-plugins": "ServiceAccount",
        },
    }
