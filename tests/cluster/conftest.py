import os
import threading

import pytest
import yaml

from tests.cluster.api import Api
from tests.cluster.desk import NODE_IP, Desk
from tests.support.minio import start_minio
from tests.support.programs import TEST_FILES
from tests.support.proxy import start_proxy

CRDS = {
    "pytorchjob": ["kubeflow.org_pytorchjobs.yaml"],
    "trainjob": ["trainer.kubeflow.org_trainjobs.yaml", "trainer.kubeflow.org_trainingruntimes.yaml"],
    "job": [],
}


@pytest.fixture(scope="session")
def api():
    """The local cluster, as its administrator."""
    if "GENK8S_TEST_KUBECONFIG" not in os.environ:
        pytest.skip("needs the local cluster of `make test-cluster`")
    return Api(os.environ["GENK8S_TEST_KUBECONFIG"])


@pytest.fixture(scope="session")
def needs_kind(api):
    """Installs Kubeflow's own CRDs for a kind of job, or skips the test where their files are missing."""
    folder, installed = TEST_FILES / "crds", set()

    def install(*kinds):
        for name in {name for kind in kinds for name in CRDS[kind]} - installed:
            if not (folder / name).exists():
                pytest.skip(f"needs Kubeflow's crds/{name} in the folder that GENK8S_TEST_FILES names")
            api.define(yaml.load((folder / name).read_text(), yaml.CSafeLoader))
            installed.add(name)

    return install


@pytest.fixture(scope="session")
def pod_store(api, tmp_path_factory):
    """A MinIO that both the pods and the desk reach."""
    with start_minio(tmp_path_factory.mktemp("minio"), NODE_IP) as server:
        yield server


@pytest.fixture
def bare_desk(api, pod_store, tmp_path, monkeypatch):
    """A namespace of its own, in which no operator runs."""
    desk = Desk(api, tmp_path, pod_store)
    for name, value in desk.environment.items():
        monkeypatch.setenv(name, value)
    try:
        desk.install()
        yield desk
    finally:
        desk.remove()


@pytest.fixture
def desk(bare_desk):
    with bare_desk.operators():
        yield bare_desk


@pytest.fixture
def brake(pod_store):
    """A job with `brake.options` takes 1.5 s a step until `brake.set()`, however fast or busy the machine is.

    It stores a preview at each step, through a proxy that keeps previews waiting.
    """
    released = threading.Event()

    def hold(exchange):
        if "/previews/" in exchange.path:
            released.wait(1.5)

    with start_proxy(pod_store.endpoint, NODE_IP) as proxy:
        proxy.rule = hold
        released.options = ["--env", f"AWS_ENDPOINT_URL={proxy.endpoint}", "train.steps=100", "log.every_steps=1"]
        released.options += ["preview.every_steps=1", "preview.count=1", "sample.steps=1"]
        yield released
