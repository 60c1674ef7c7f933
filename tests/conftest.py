import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# A developer's own services and models must never be reached from a test.
for name in list(os.environ):
    if name.startswith("REMORY_") and name not in ("REMORY_GOLDEN", "REMORY_CACHE"):
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Indexes appear in their own time, so only the tests of recall have them.
    "REMORY_EMBEDDER": "off",
}

# The tests start many processes, and compiling torch and Transformers anew would take most of each one's time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
if "PYTEST_XDIST_WORKER" in os.environ:
    # torch's threads spin while they wait, on a core that the other test process needs.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.support.fixtures"]
_FILES_WITH_OWN_SERVERS = (
    "test_recall.py",
    "test_connections.py",
    "test_corpus.py",
    "test_packing.py",
    "test_one_command.py",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share servers in one of xdist's processes, so that each server starts once."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item.path)))


def _group_of(file):
    if file.parent.name in ("integration", "gateway") and file.name not in _FILES_WITH_OWN_SERVERS:
        return "stack"
    if file.name in ("test_stack.py", "test_git_install.py"):
        return "stack"
    if file.parent.name in ("helm", "training"):
        return file.parent.name
    return f"{file.parent.name}.{file.stem}"


@pytest.fixture(autouse=True)
def _no_stack_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv("REMORY_HOME", str(tmp_path / "no-stack"))
