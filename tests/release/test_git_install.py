"""The base install, from a git URL and with only its own dependencies, beside a stack that another install runs."""

import shutil
import subprocess
import sys
import venv

import pytest

import remory
from tests.support.paths import ROOT, SAMPLE
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    # A repository of its own, so that what is tested is the working tree and not the last commit.
    repository, environment = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("client")
    for name in ("remory", "worker", "model_repo"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message=Test"]):
        subprocess.check_output([*git, *words], cwd=repository)

    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    options = ["--no-compile", "--disable-pip-version-check", "--constraint", ROOT / "constraints.txt"]
    # Older versions of pip refuse a URL with no host.
    requirement = f"remory-service @ git+file://localhost{repository}"
    subprocess.check_output([sys.executable, "-m", "pip", "--python", python, "install", *options, requirement])
    return python


def test_it_has_the_command_and_none_of_the_servers_packages(python):
    installed = {path.name.partition("-")[0] for path in python.parents[1].glob("lib/*/site-packages/*.dist-info")}

    assert (
        subprocess.check_output([python.with_name("remory"), "--version"], text=True).split()[1] == remory.__version__
    )
    assert "boto3" in installed
    assert not installed & {"torch", "transformers", "tritonclient", "psutil", "filelock", "jinja2"}


def test_it_compacts_on_a_running_stack_and_shows_its_status(python, stack):
    agent = Stack(stack.home, python=python)

    status = agent.json("status")
    memory = agent.json("compact", SAMPLE, "--session", "from-git", "--budget", 2000)

    assert (status["running"], status["engine"]) == (True, stack.json("status")["engine"])
    assert memory["num_soft_tokens"] > 0
    assert agent.json("fetch", "from-git") | {"job": memory["job"]} == memory


def test_it_sees_a_service_that_does_not_answer(python, stack):
    (redis,) = (each for each in stack.processes() if each.name() == "redis-server")
    redis.suspend()
    try:
        services = Stack(stack.home, python=python).json("status", code=1)["services"]
    finally:
        redis.resume()

    assert (services["redis"]["running"], services["s3"]["running"]) == (False, True)


def test_without_a_stack_it_says_so_and_names_the_extra_that_starts_one(python, tmp_path):
    agent = Stack(tmp_path / "home", python=python)

    assert agent.json("status", code=1)["services"]["redis"]["detail"] == "stopped"
    assert "remory-service[local]" in agent.json("compact", SAMPLE, "--session", "s", code=1)["error"]
