import json
import subprocess
import sys

import torch

from benchmarks import device
from tests.support.paths import ROOT

WITHOUT_THE_SERVICES_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["boto3", "celery", "redis", "pydantic_settings", "tritonclient", "ml_dtypes"]))
runpy.run_module("benchmarks.device", run_name="__main__")
"""


def test_it_runs_with_torch_and_transformers_alone():
    options = ["--geometry", "tiny", "--tokens", "1100", "--rounds", "1", "--peak-tflops", "1"]

    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_SERVICES_PACKAGES, *options], cwd=ROOT)

    assert {"tokens_per_s", "share_of_peak", "peak_memory_gb"} <= json.loads(output).keys()


def test_the_released_geometry_has_the_released_networks_size_and_a_27b_actor():
    encoder = device.build_encoder(device.GEOMETRIES["released"], torch.device("meta"), torch.bfloat16, 1024)

    assert sum(each.numel() for each in encoder.network.state_dict().values()) == 2_005_757_189
    assert round(encoder.actor.model.num_parameters() / 1e9) == 27
