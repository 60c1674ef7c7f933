import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
SAMPLE = ROOT / "examples" / "transcript.json"


def read_sample():
    sample = json.loads(SAMPLE.read_text())
    return sample["messages"], sample["tools"]


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is other people's data, and is not in ../shared/data")
    return path
