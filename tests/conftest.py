import os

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

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_stack_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv("REMORY_HOME", str(tmp_path / "no-stack"))
