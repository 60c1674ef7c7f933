"""The text-only profile's pods at work, as local processes."""

import json
from contextlib import closing

from tests.release.helm.node import Node
from tests.release.helm.tools import TEXT_ONLY, TRIAL, render
from tests.support.upstream import Upstream


def test_helm_test_passes_with_no_triton_and_a_closed_apis_summaries(tmp_path, images):
    with Upstream([{"id": "closed"}], kind="closed").running() as upstream, closing(Node(tmp_path, images)) as node:
        node.apply(render(TRIAL, TEXT_ONLY, {"worker": {"summary": {"url": upstream.url, "model": "closed"}}}))
        node.start("redis", "s3", "sweeper", "gateway", "worker")

        code, printed = node.pod("test").run()

        assert code == 0, printed
        assert json.loads(printed)["num_soft_tokens"] == 0
        assert upstream.summary_requests
        assert all(pod.passes("liveness") for pod in node.running.values())
        assert "it estimates tokens" in node.running["worker"].log.read_text()
