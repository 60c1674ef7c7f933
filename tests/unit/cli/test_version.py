import tomllib

from typer.testing import CliRunner

import remory
from remory.cli.main import app
from tests.support.paths import ROOT


def test_the_command_and_the_package_give_the_projects_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    done = CliRunner().invoke(app, ["--version"])

    assert (done.exit_code, done.stdout, remory.__version__) == (0, f"remory {version}\n", version)
