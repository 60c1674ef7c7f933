"""What a Dockerfile installs, made in a folder by its own COPY and RUN lines, with this Python for its base."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

DOCKERFILES = {"remory": ROOT / "Dockerfile", "remory-triton": ROOT / "Dockerfile.triton"}
_PREFIX = "/opt/remory"


def stages(dockerfile):
    """Each stage's instructions, as (keyword, the rest)."""
    text = re.sub(r"^#.*\n|\\\n", "", dockerfile.read_text(), flags=re.MULTILINE)
    return [re.findall(r"^([A-Z]+) (.*)", stage, re.MULTILINE) for stage in re.split(r"\n(?=FROM )", text)]


def variables_of(stage):
    return dict(pair.split("=", 1) for word, rest in stage if word == "ENV" for pair in shlex.split(rest))


class Image:
    def __init__(self, name, folder):
        self.prefix, self._folder = folder / "environment", folder
        self._build_stage, self._final_stage = stages(DOCKERFILES[name])
        self.paths = {_PREFIX: self.prefix}
        """Where each of the image's own folders is."""
        self._inherited = {"PYTHONPATH": str(_write_base_packages(folder))} if name == "remory-triton" else {}

    def build(self):
        source = self._folder / "source"
        source.mkdir()
        # Compiling every module would take longer than the install.
        variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PIP_COMPILE": "0"}
        variables |= self._inherited | variables_of(self._build_stage)
        for keyword, rest in self._build_stage:
            if keyword == "COPY":
                *names, target = rest.split()
                _copy(names, source / target)
            elif keyword == "RUN":
                script = rest.replace(_PREFIX, shlex.quote(str(self.prefix)))
                done = subprocess.run(["sh", "-c", script], cwd=source, env=variables, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
        shutil.rmtree(source)
        for keyword, rest in self._final_stage:
            if keyword == "COPY" and not rest.startswith("--from"):
                *names, target = rest.split()
                self.paths[target] = _copy(names, self._folder / target.lstrip("/"))
        return self

    @property
    def variables(self):
        return self._inherited | variables_of(self._final_stage)

    @property
    def packages(self):
        return {path.name.partition("-")[0].lower() for path in self.prefix.glob("lib/*/site-packages/*.dist-info")}


def _write_base_packages(folder):
    """NVIDIA's base has a folder of packages on PYTHONPATH. This one holds a numpy that pip would accept."""
    packages = folder / "base-packages"
    record = packages / "numpy-1.26.4.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 1.26.4\n")
    (packages / "numpy.py").write_text("raise ImportError('this numpy belongs to the base image')\n")
    return packages


def _copy(names, target):
    sent = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for name in names:
        assert name in sent, f".dockerignore keeps {name} from the build"
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target)
    return target
