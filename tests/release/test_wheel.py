import json
import site
import subprocess
import sys
import venv
from pathlib import Path

from tests.support.paths import ROOT, SAMPLE
from tests.support.stack import Stack


def test_the_built_wheel_compacts_outside_the_checkout(tmp_path, tiny):
    subprocess.check_output([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT])
    environment = tmp_path / "my env"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    (wheel,) = tmp_path.glob("remory_service-*.whl")
    subprocess.check_output(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel]
    )
    # The dependencies are borrowed, to save minutes. The checkout is not: a borrowed folder's .pth files are not read.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    stack = Stack(tmp_path / "home", python=python, actor=tiny["actor"], device="cpu", allow_untrained=True)

    with stack.stopped_afterwards():
        command = [python.with_name("remory"), "compact", SAMPLE, "--session", "s", "--json"]
        memory = json.loads(subprocess.check_output(command, env=stack.environment, cwd=tmp_path, timeout=600))

    code = "import remory.local.programs as programs; print(programs.MODEL_REPOSITORY)"
    assert Path(subprocess.check_output([python, "-c", code], cwd=tmp_path, text=True).strip()).parent == packages
    assert (memory["version"], memory["budget"], memory["trained"]) == (1, 2048, False)
    assert memory["num_soft_tokens"] > 0
