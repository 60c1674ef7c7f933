import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from remory import *; import remory.cli.main, remory.jobs.queue",
            {"torch", "transformers", "jinja2", "tritonclient", "structlog", "httpx", "psutil", "filelock"},
        ),
        # Not boto3, which accelerate loads wherever it is installed.
        ("import remory.model.encoder, remory.model.untrained", {"celery", "redis", "pydantic_settings"}),
    ],
    ids=["an agent", "the model"],
)
def test_each_part_loads_only_what_its_install_has(code, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)

    assert "remory" in loaded.split()
    assert absent & set(loaded.split()) == set()
