"""The trial's S3 pod, in images that start their server in different ways. MinIO stands in for Silo."""

import boto3
import pytest

from tests.release.helm.node import Node
from tests.release.helm.tools import HOST, TRIAL, render


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path, images={})
    node.apply(render(TRIAL))
    yield node
    node.close()


def switch_to_silos_layout(node):
    """Its image has no program called `minio`, only `silo` and an entry point that runs it."""
    programs = node.folder / "bin"
    (programs / "minio").rename(programs / "silo")
    entry_point = programs / "docker-entrypoint.sh"
    entry_point.write_text('#!/bin/sh\nexec silo "$@"\n')
    entry_point.chmod(0o755)


def start_s3(node):
    node.start("s3")
    variables = node.running["s3"].variables
    return boto3.client(
        "s3",
        endpoint_url=f"http://{HOST}:{node.port('s3', 's3')}",
        region_name="us-east-1",
        aws_access_key_id=variables["MINIO_ROOT_USER"],
        aws_secret_access_key=variables["MINIO_ROOT_PASSWORD"],
    )


def test_the_pod_starts_in_silos_image_on_the_volume_that_minios_image_wrote(node):
    start_s3(node).put_object(Bucket="remory", Key="kept", Body=b"a session")
    node.stop("s3")

    switch_to_silos_layout(node)

    assert start_s3(node).get_object(Bucket="remory", Key="kept")["Body"].read() == b"a session"
