"""The platform chart's own pods, and TorchX's own command, on the local cluster."""

import os
import shutil
import subprocess
import uuid

import pytest

from genk8s_trainers import __version__
from tests.support.programs import ROOT, program, wait_for

pytestmark = pytest.mark.cluster

IMAGE = f"localhost/genk8s-randar:{__version__}"


def test_helm_test_passes_only_if_pods_can_write_to_the_bucket(bare_researcher):
    assert f"Pods can write to {bare_researcher.bucket}" in bare_researcher.helm("test", "genk8s", "--logs").stdout
    bare_researcher.store.client().delete_bucket(Bucket=bare_researcher.bucket.removeprefix("s3://"))
    with pytest.raises(AssertionError, match="There is no bucket"):
        bare_researcher.helm("test", "genk8s", "--logs")


def test_the_charts_own_s3_server_takes_writes_from_pods(bare_researcher, tmp_path):
    """`make test-images` builds the server's image. Otherwise its program is put on the volume of a family's image."""
    is_built = "s3" in os.environ.get("GENK8S_TEST_IMAGES", "").split()
    researcher, name = bare_researcher, f"s3-{uuid.uuid4().hex[:8]}"
    (volume := tmp_path / "volume").mkdir(mode=0o777)
    volume.chmod(0o777)
    if not is_built:
        shutil.copy(program("minio"), volume / "minio")
    claim = {"namespace": researcher.namespace, "name": "genk8s-s3"}
    spec = {"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "claimRef": claim}
    researcher.api.create(
        "persistentvolumes", None, {"metadata": {"name": name}, "spec": spec | {"hostPath": {"path": str(volume)}}}
    )
    deployment = f"{researcher.api.server}/apis/apps/v1/namespaces/{researcher.namespace}/deployments/genk8s-s3"
    try:
        upgrade = [
            "upgrade",
            "genk8s",
            ROOT / "charts/genk8s",
            "--set",
            f"image.registry=localhost,s3.enabled=true,s3.image={'' if is_built else IMAGE}",
        ]
        researcher.helm(*upgrade)
        keys = researcher.api.get("secrets", researcher.namespace, "genk8s-credentials")["data"]
        researcher.helm(*upgrade)
        assert researcher.api.get("secrets", researcher.namespace, "genk8s-credentials")["data"] == keys
        path = {"name": "PATH", "value": "/data:/usr/bin:/bin"}
        change = [{"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": path}]
        if not is_built:
            headers = {"Content-Type": "application/json-patch+json"}
            researcher.api.request("PATCH", deployment, json=change, headers=headers)
        wait_for(
            lambda: researcher.api.request("GET", deployment)["status"].get("readyReplicas"), "MinIO", 240, pause=1
        )
        assert "Pods can write to s3://genk8s" in researcher.helm("test", "genk8s", "--logs").stdout
    finally:
        researcher.api.request("DELETE", deployment, allow=[404])
        researcher.api.delete("persistentvolumes", None, name)


def test_torchx_submits_reports_and_cancels(bare_researcher):
    def torchx(*arguments):
        options = {"env": os.environ | bare_researcher.environment, "cwd": bare_researcher.folder, "timeout": 300}
        result = subprocess.run([program("torchx"), *arguments], capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    job = "genk8s.train --family randar --preset tiny --name job1 --cpu 50m train.steps=3"
    handle = torchx("run", "-s", "genk8s", "-cfg", "kind=job", *job.split()).strip()
    assert handle == f"genk8s://torchx/{bare_researcher.namespace}:job1"
    assert bare_researcher.wait("job1", lambda status: status.has_ended).durable_step == 3
    assert "SUCCEEDED" in torchx("status", handle)
    assert handle in torchx("list", "-s", "genk8s")
    assert "[rank 0]" in torchx("log", handle)

    # TorchX cancels only what has not ended.
    waiting = ["-cfg", "kind=job,skip_checks=True,node_selector=no-such:node", *job.replace("job1", "job2").split()]
    handle = torchx("run", "-s", "genk8s", *waiting).strip()
    assert "PENDING" in torchx("status", handle)
    torchx("cancel", handle)
    assert bare_researcher.leftovers("job2") == []

    echo = ["utils.echo", "--image", IMAGE, "--msg", "hello ${replica_id}"]
    handle = torchx("run", "-s", "genk8s", "-cfg", "kind=job", "--wait", *echo).split()[0]
    assert "hello 0" in torchx("log", handle)
