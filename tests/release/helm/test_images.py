"""The Dockerfiles and compose.yaml, as far as they can be checked without a container engine."""

import json
import os
import re
import subprocess

import pytest

from helm.schema import setting_names
from tests.release.helm.images import DOCKERFILES, stages
from tests.release.helm.tools import TRIAL, output, render, run
from tests.support.paths import ROOT

PASSWORDS = {"REDIS_PASSWORD": "a", "S3_PASSWORD": "b", "API_KEY": "c"}


def compose(variables):
    files = ("--file", ROOT / "compose.yaml", "--env-file", os.devnull)
    return run("docker-compose", *files, "config", "--format=json", environment=variables)


def test_the_workers_image_has_no_torch(images):
    packages = images["remory"].result().packages

    assert {"remory_service", "celery", "fastapi"} <= packages
    assert not {"torch", "accelerate", "nvidia_pytriton"} & packages


def test_tritons_image_has_the_numpy_that_its_stub_needs_and_not_its_bases(images):
    image = images["remory-triton"].result()
    command = [image.prefix / "bin" / "python3", "-c", "import numpy; print(numpy.__version__)"]

    assert subprocess.check_output(command, env=image.variables).startswith(b"1.")


def test_tritons_image_has_the_kernels_that_transformers_looks_for(images):
    (kernels,) = images["remory-triton"].result().prefix.glob("lib/*/site-packages/fla/ops/gated_delta_rule")

    # Importing them needs the kernel compiler, which comes only with torch's CUDA build.
    exported = (kernels / "__init__.py").read_text()
    assert "chunk_gated_delta_rule" in exported
    assert "fused_recurrent_gated_delta_rule" in exported


@pytest.mark.parametrize("dockerfile", DOCKERFILES.values(), ids=DOCKERFILES)
def test_an_image_has_one_pinned_base_and_runs_as_the_charts_user(dockerfile):
    build, final = map(dict, stages(dockerfile))
    user = render(TRIAL).pods["worker"]["spec"]["securityContext"]

    assert re.fullmatch(r"\S+:\d+\.\d+\S*", final["FROM"])
    assert build["FROM"] == f"{final['FROM']} AS build"
    assert final["USER"] == f"{user['runAsUser']}:{user['runAsGroup']}"


def test_compose_runs_what_the_chart_runs():
    services = json.loads(output(compose(PASSWORDS)))["services"]
    chart = render(TRIAL, {"worker": {"concurrency": 4}})
    worker, default_command = chart.container("worker"), dict(stages(DOCKERFILES["remory"])[-1])["CMD"]

    assert {name: each["image"] for name, each in services.items()} == {
        name: chart.container(name)["image"] for name in services
    }
    assert json.loads(default_command) == worker["command"] + worker["args"]
    # Compose prints a dollar sign doubled.
    s3_words = [word.replace("$$", "$") for word in services["s3"]["entrypoint"] + services["s3"]["command"]]
    assert s3_words == chart.container("s3")["command"] + chart.container("s3")["args"]
    assert services["gateway"]["command"] == chart.container("gateway")["command"]
    assert (
        services["triton"]["healthcheck"]["test"][1:] == chart.container("triton")["livenessProbe"]["exec"]["command"]
    )
    assert {name for each in services.values() for name in each["environment"] if "REMORY" in name} <= setting_names()


def test_compose_takes_another_s3_image_and_can_turn_thinking_off():
    given = {"S3_IMAGE": "registry.example.com/minio:1", "REMORY_SUMMARY_THINKING": "false"}

    services = json.loads(output(compose(PASSWORDS | given)))["services"]

    assert services["s3"]["image"] == "registry.example.com/minio:1"
    assert services["worker"]["environment"]["REMORY_SUMMARY_THINKING"] == "false"


def test_compose_exposes_only_the_gateway_and_only_on_loopback():
    services = json.loads(output(compose(PASSWORDS)))["services"]

    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])]
    assert published == [("gateway", "127.0.0.1")]
    neighbours = {name for name, each in services.items() if each["networks"].keys() & services["triton"]["networks"]}
    assert neighbours == {"triton", "worker"}


@pytest.mark.parametrize("missing", PASSWORDS)
def test_compose_has_no_default_password(missing):
    done = compose(PASSWORDS | {missing: ""})

    assert done.returncode == 1
    assert missing in done.stderr
