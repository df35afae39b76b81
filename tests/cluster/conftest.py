import os
import threading
from pathlib import Path

import pytest
import yaml

from tests.cluster import kueue
from tests.cluster.api import Api
from tests.cluster.researcher import NODE_IP, Researcher
from tests.support.minio import start_minio
from tests.support.programs import TEST_FILES
from tests.support.proxy import start_proxy

CRDS = {
    "pytorchjob": ["kubeflow.org_pytorchjobs.yaml"],
    "trainjob": ["trainer.kubeflow.org_trainjobs.yaml", "trainer.kubeflow.org_trainingruntimes.yaml"],
    "job": [],
}
CRD_FOLDER = TEST_FILES / "crds"


def pytest_collection_modifyitems(items):
    """The tests that start no pod go last. They are short, so all pytest workers finish at about the same time."""
    items.sort(key=lambda item: item.path == Path(__file__).with_name("test_submit_checks.py"))


def skip_unless_required(reason):
    if os.environ.get("GENK8S_TEST_CLUSTER_REQUIRED"):
        pytest.fail(f"GENK8S_TEST_CLUSTER_REQUIRED is set, and this test {reason}.", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def api():
    """The local cluster, as its administrator.

    The CRDs are installed before any test starts, because the API server answers 429 to the first requests for a new
    kind, which would fail a test that runs at that moment.
    """
    if "GENK8S_TEST_KUBECONFIG" not in os.environ:
        skip_unless_required("needs the local cluster of `make test-cluster`")
    api = Api(os.environ["GENK8S_TEST_KUBECONFIG"])
    files = [CRD_FOLDER / name for names in CRDS.values() for name in names]
    for crd in (*kueue.CRDS, *(yaml.load(file.read_text(), yaml.CSafeLoader) for file in files if file.exists())):
        api.define(crd)
    return api


@pytest.fixture
def needs_kind():
    """Skips the test if Kubeflow's own CRDs for these kinds of job are missing."""

    def check(*kinds):
        for name in (name for kind in kinds for name in CRDS[kind]):
            if not (CRD_FOLDER / name).exists():
                skip_unless_required(f"needs Kubeflow's crds/{name} in the folder that GENK8S_TEST_FILES names")

    return check


@pytest.fixture(scope="session")
def pod_store(api, tmp_path_factory):
    """A MinIO that both the pods and the researcher reach."""
    with start_minio(tmp_path_factory.mktemp("minio"), NODE_IP) as server:
        yield server


@pytest.fixture
def bare_researcher(api, pod_store, tmp_path, monkeypatch):
    """A namespace of its own, in which no operator runs."""
    researcher = Researcher(api, tmp_path, pod_store)
    for name, value in researcher.environment.items():
        monkeypatch.setenv(name, value)
    try:
        researcher.install()
        yield researcher
    finally:
        researcher.remove()


@pytest.fixture
def researcher(bare_researcher):
    with bare_researcher.operators():
        yield bare_researcher


@pytest.fixture
def brake(pod_store):
    """A job with `brake.options` takes 1.5 s a step until `brake.set()`, however fast or busy the machine is.

    It stores a preview at each step, through a proxy that keeps previews waiting.
    """
    released = threading.Event()

    def hold(exchange):
        if "/previews/0" in exchange.path:
            released.wait(1.5)

    with start_proxy(pod_store.endpoint, NODE_IP) as proxy:
        proxy.rule = hold
        released.options = ["--env", f"AWS_ENDPOINT_URL={proxy.endpoint}", "train.steps=100", "log.every_steps=1"]
        released.options += ["preview.every_steps=1", "preview.count=1", "sample.steps=1"]
        yield released
