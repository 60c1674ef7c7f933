"""Runs rendered pods as processes, with their own commands, variables, Secrets, volumes and probes.

Only places are changed: a mount becomes a folder, a port a free one, and a Service or 0.0.0.0 becomes loopback.
"""

import base64
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx
from huggingface_hub.constants import HF_HUB_CACHE

from remory.local import programs
from tests.release.helm.tools import HOST, free_port, program, selects
from tests.support.stack import wait_until

# What a download from the hub needs, and what keeps boto3 from looking for a metadata service.
_INHERITED = re.compile(r"HF_(HUB_|ENDPOINT)|SSL_CERT_|.*_CA_BUNDLE|(?i:(https|no)_proxy)|AWS_EC2_METADATA_DISABLED")


class Node:
    def __init__(self, folder, images):
        self.folder, self._images = folder, images
        self.secrets, self.running = {}, {}
        self.http = httpx.Client(trust_env=False, timeout=60, headers={"Connection": "close"})
        self._ports = defaultdict(free_port)
        self._memory_prefix = f"remory_{secrets.token_hex(4)}_"
        self._install_base_programs()

    def apply(self, rendered):
        """Pods that start from now on are these. A Secret that exists is kept, as the chart keeps it in a cluster."""
        self.rendered = rendered
        for each in rendered.all("Secret").values():
            data = {key: base64.b64decode(value).decode() for key, value in each["data"].items()}
            self.secrets.setdefault(each["metadata"]["name"], data)

    def pod(self, component):
        return Pod(self, component)

    def start(self, *components):
        """Those that are not running, and waits until all are ready."""
        for component in components:
            if component not in self.running:
                self.running[component] = self.pod(component).spawn()
        for component in components:
            self.running[component].wait_until_ready()

    def stop(self, component):
        return self.running.pop(component).stop()

    def close(self):
        for pod in self.running.values():
            pod.kill()
        for path in Path("/dev/shm").glob(f"{self._memory_prefix}*"):
            path.unlink()

    def port(self, component, port):
        """For a container's port, by its number or its name."""
        named = {each["name"]: each["containerPort"] for each in self.rendered.container(component).get("ports", [])}
        return self._ports[component, named[port] if isinstance(port, str) else port]

    def address(self, service, port):
        (spec,) = (
            each["spec"] for each in self.rendered.all("Service").values() if each["metadata"]["name"] == service
        )
        (target,) = (each["targetPort"] for each in spec["ports"] if port in (each["port"], each["name"]))
        pods, selector = self.rendered.pods, {"matchLabels": spec["selector"]}
        (component,) = (name for name, pod in pods.items() if selects(selector, pod["metadata"]["labels"]))
        return f"{HOST}:{self.port(component, target)}"

    def image(self, reference):
        """None for another project's."""
        image = self._images.get(reference.partition(":")[0])
        return image.result() if image else None

    def volume(self, spec):
        """A claim's folder outlives its pod."""
        claim = spec.get("persistentVolumeClaim")
        folder = self.folder / (claim["claimName"] if claim else f"{spec['name']}-{secrets.token_hex(4)}")
        folder.mkdir(exist_ok=True)
        for item in spec.get("secret", {}).get("items", []):
            (folder / item["path"]).write_text(self.secrets[spec["secret"]["secretName"]][item["key"]])
        return folder

    def _install_base_programs(self):
        """Those that come with the base images."""
        assert not programs.why_triton_cannot_run()
        folder = self.folder / "bin"
        folder.mkdir()
        for path in (program("minio"), program("redis-server"), program("redis-server").with_name("redis-cli")):
            (folder / path.name).symlink_to(path)
        triton = [
            "env",
            f"LD_LIBRARY_PATH={sysconfig.get_config_var('LIBDIR')}:{sys.base_prefix}/lib",
            str(programs.prepare_triton(self.folder)),
            f"--backend-directory={self.folder}/backends",
            f"--backend-config=python,shm-region-prefix-name={self._memory_prefix}",
        ]
        (folder / "tritonserver").write_text(f'#!/bin/sh\nexec {shlex.join(triton)} "$@"\n')
        (folder / "tritonserver").chmod(0o755)


class Pod:
    def __init__(self, node, component):
        self._node, self._component = node, component
        self._spec, self._container = node.rendered.pods[component]["spec"], node.rendered.container(component)
        self.log = node.folder / f"{component}-{secrets.token_hex(4)}.log"
        image = node.image(self._container["image"])
        volumes = {each["name"]: each for each in self._spec["volumes"]}
        mounts = {each["mountPath"]: node.volume(volumes[each["name"]]) for each in self._container["volumeMounts"]}
        self._paths = (image.paths if image else {}) | mounts
        self._words = [*self._container["command"], *self._container.get("args", [])]
        given = {"PATH": "$PATH"} | (image.variables if image else {})
        given |= {each["name"]: self._value(each) for each in self._container["env"]}
        self.variables = {name: value for name, value in os.environ.items() if _INHERITED.match(name)}
        self.variables |= {"HF_HUB_CACHE": HF_HUB_CACHE} | {name: self._local(value) for name, value in given.items()}
        self.variables["PATH"] = self.variables["PATH"].replace("$PATH", f"{node.folder}/bin:{os.defpath}")

    def spawn(self):
        with self.log.open("wb") as log:
            self.process = self._execute(self._words, stdout=log)
        return self

    def run(self):
        """Its exit code and its output."""
        return self.spawn().process.wait(timeout=900), self.log.read_text()

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, f"{self._component} exited:\n{self.log.read_text()[-4000:]}"
            return self._is_listening() and all(self.passes(kind) for kind in kinds)

        kinds = [kind for kind in ("startup", "readiness") if f"{kind}Probe" in self._container]
        wait_until(is_ready, timeout_s=900)

    def passes(self, kind):
        return self.why_failing(kind) is None

    def why_failing(self, kind):
        probe = self._container[f"{kind}Probe"]
        if "exec" in probe:
            command = self._execute(probe["exec"]["command"], stdout=subprocess.PIPE)
            printed = command.communicate(timeout=120)[0].decode()
            return printed if command.returncode else None
        if "tcpSocket" in probe:
            return None if self._is_listening(probe["tcpSocket"]["port"]) else "refused"
        try:
            answer = self.get(probe["httpGet"]["port"], probe["httpGet"]["path"])
        except httpx.TransportError as error:
            return str(error)
        return None if answer.is_success else answer.text

    def get(self, port, path):
        return self._node.http.get(f"http://{HOST}:{self._node.port(self._component, port)}{path}")

    def stop(self):
        """Its exit code, which must come within its grace period."""
        self.process.terminate()
        try:
            return self.process.wait(timeout=self._spec.get("terminationGracePeriodSeconds", 30))
        finally:
            self.kill()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _is_listening(self, port=None):
        port = self._node.port(self._component, port or self._container["ports"][0]["name"])
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    def _execute(self, words, stdout):
        first, *rest = map(self._local, words)
        return subprocess.Popen(
            [shutil.which(first, path=self.variables["PATH"]) or first, *rest],
            env=self.variables,
            cwd=self._node.folder,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        reference = variable["valueFrom"]["secretKeyRef"]
        return self._node.secrets[reference["name"]][reference["key"]]

    def _local(self, text):
        services = "|".join(each["metadata"]["name"] for each in self._node.rendered.all("Service").values())
        ports = [str(each["containerPort"]) for each in self._container.get("ports", [])]
        ports += re.findall(r"port=(\d+)", " ".join(self._words))
        places = [
            rf"(?P<service>{services}):(?P<service_port>\d+)",
            rf"(?<![\w/])(?P<path>{'|'.join(self._paths)})\b",
            rf"\b(?P<port>{'|'.join(ports) or '(?!)'})\b",
            r"0\.0\.0\.0",
        ]

        def replace(found):
            if found["service"]:
                return self._node.address(found["service"], int(found["service_port"]))
            if found["path"]:
                return str(self._paths[found["path"]])
            return str(self._node.port(self._component, int(found["port"]))) if found["port"] else HOST

        return re.sub("|".join(places), replace, text)
