"""A real Prometheus that loads the rendered rules, and scrapes what the rendered ServiceMonitor selects."""

import json
from contextlib import contextmanager, suppress

import httpx

from remory.local import processes
from tests.release.helm.tools import HOST, free_port, program, selects
from tests.support.stack import wait_until


def queries_in(rendered):
    """Those of the dashboard, those of the autoscalers, and each alert's."""
    (dashboard,) = map(json.loads, rendered.all("ConfigMap")["dashboard"]["data"].values())
    triggers = [each for scaler in rendered.all("ScaledObject").values() for each in scaler["spec"]["triggers"]]
    (group,) = rendered.all("PrometheusRule")["alerts"]["spec"]["groups"]
    return (
        [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]],
        [each["metadata"]["query"] for each in triggers],
        {rule["alert"]: rule["expr"] for rule in group["rules"]},
    )


@contextmanager
def running_prometheus(node, folder):
    """Yields a function from a query to its series, once every target has been scraped twice."""
    jobs = list(_jobs(node))
    config = {"global": {"scrape_interval": "2s"}, "rule_files": ["rules.json"], "scrape_configs": jobs}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rules.json").write_text(json.dumps(node.rendered.all("PrometheusRule")["alerts"]["spec"]))
    address, log = f"{HOST}:{free_port()}", folder / "prometheus.log"
    command = [program("prometheus"), "--config.file=config.json", f"--web.listen-address={address}"]
    child = processes.spawn(str(folder), command, {}, log)
    client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60)

    def ask(query):
        answer = client.get("/api/v1/query", params={"query": query})
        assert answer.is_success, f"{query}: {answer.text}"
        return answer.json()["data"]["result"]

    def has_scraped():
        assert child.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return client.get("/-/ready").is_success and len(ask("sum_over_time(up[5m]) >= 2")) == len(jobs)

    try:
        wait_until(has_scraped)
        yield ask
    finally:
        processes.stop([str(folder)], grace_s=0)


def _jobs(node):
    """With the labels that the Prometheus Operator gives."""
    monitor = node.rendered.all("ServiceMonitor")["metrics"]["spec"]
    for service in node.rendered.all("Service").values():
        name, ports = service["metadata"]["name"], [each["name"] for each in service["spec"]["ports"]]
        for endpoint in monitor["endpoints"]:
            if selects(monitor["selector"], service["metadata"]["labels"]) and endpoint["port"] in ports:
                labels = {"namespace": service["metadata"]["namespace"], "service": name, "pod": f"{name}-0"}
                targets = {"targets": [node.address(name, endpoint["port"])], "labels": labels}
                yield {"job_name": name, "metrics_path": endpoint["path"], "static_configs": [targets]}
