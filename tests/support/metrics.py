import json
from collections import Counter

import httpx
from prometheus_client.parser import text_string_to_metric_families


def engine_metrics(stack, **labels):
    """The engine's own metrics on Triton's port, each summed over the series that have these labels."""
    port = json.loads((stack.home / "stack.json").read_text())["ports"]["triton_metrics"]
    totals = Counter()
    for family in text_string_to_metric_families(httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text):
        for sample in family.samples:
            if sample.name.startswith("remory_engine_") and labels.items() <= sample.labels.items():
                totals[sample.name] += sample.value
    return totals
