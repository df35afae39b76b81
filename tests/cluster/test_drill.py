"""`genk8s drill` as a researcher, on a sound cluster and on one that is broken on purpose."""

import signal

import pytest

from genk8s_trainers import __version__
from genk8s_trainers.store import open_store
from tests.cluster.researcher import NODE_IP, SECONDS
from tests.cluster.test_reasons import counts_gpus, eight_gpus  # noqa: F401
from tests.support.drill import BROKEN, assert_failed, assert_passed
from tests.support.programs import wait_for
from tests.support.proxy import RESET, start_proxy

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]
DRILL = ["drill", "--image", f"localhost/genk8s-randar:{__version__}", "--cpu", "50m", "--timeout", "180"]
ONE_POD = ["--kind", "job", "--nodes", "1"]


@pytest.fixture
def drill(bare_researcher, tmp_path):
    """Runs it in a client without torch. Afterwards only what was there before may be left."""
    researcher, store = bare_researcher, open_store(bare_researcher.bucket)
    store.write("runs/drill-theirs/run.json", b"{}")
    (tmp_path / "torch.py").write_text("raise ImportError('The client has no torch.')")
    yield lambda *flags: researcher.genk8s(*DRILL, *flags, "--json", check=False, PYTHONPATH=str(tmp_path))
    assert researcher.leftovers("drill") == []
    assert list(store.sizes()) == ["runs/drill-theirs/run.json"]


@pytest.mark.chaos
def test_it_passes_with_one_pod(drill):
    assert_passed(drill(*ONE_POD), "driver", "shrink", "grow")


@pytest.mark.chaos
@pytest.mark.parametrize("kind", ["pytorchjob", "job", "trainjob"])
def test_it_passes_for_each_kind(researcher, drill, needs_kind, kind):
    needs_kind(kind)
    result = drill("--kind", kind)
    print(result.stdout)
    assert_passed(result, "driver", *["shrink", "grow"] * (kind == "trainjob"))


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("part", "check", "words"),
    [("memory", "kill a worker", "had to be trained again"), ("optimizer", "same weights", "changed the weights")],
)
def test_it_finds_a_broken_recovery(bare_researcher, drill, tmp_path, part, check, words):
    bare_researcher.create("configmaps", "broken", data={"sitecustomize.py": (BROKEN / "sitecustomize.py").read_text()})
    (patch := tmp_path / "patch.yaml").write_text(
        "spec: {volumes: [{name: broken, configMap: {name: broken}}],"
        " containers: [{name: worker, volumeMounts: [{name: broken, mountPath: /broken}]}]}"
    )
    result = drill(*ONE_POD, "--pod-patch", patch, "--env", "PYTHONPATH=/broken", "--env", f"BROKEN_PART={part}")
    assert_failed(result, check, words)


def test_it_finds_that_the_bucket_refuses_the_pods(bare_researcher, drill):
    bare_researcher.create(
        "secrets", "wrong", stringData={"AWS_ACCESS_KEY_ID": "unknown", "AWS_SECRET_ACCESS_KEY": "x"}
    )
    assert_failed(drill(*ONE_POD, "--secret", "wrong"), "train", "the store refused the credentials")


@pytest.mark.chaos
def test_it_quotes_pods_that_cannot_reach_the_bucket(drill, pod_store):
    with start_proxy(pod_store.endpoint, NODE_IP) as proxy:
        proxy.rule = lambda exchange: RESET
        result = drill(*ONE_POD, "--env", f"AWS_ENDPOINT_URL_S3={proxy.endpoint}", "--timeout", "60")
    assert_failed(result, "train", "The log says: ", "s3://")


@counts_gpus
@pytest.mark.usefixtures("eight_gpus")
def test_it_finds_a_node_without_its_gpus(drill):
    result = drill(*ONE_POD, "--gpus", "1", "--memory", "1Gi")
    assert_failed(result, "driver", "Node node", "should have 1 GPU, and torch finds 0")


def test_a_wait_ends_with_its_diagnosis(drill, needs_kind):
    needs_kind("pytorchjob")
    result = drill("--nodes", "1", "--timeout", "16")
    assert_failed(result, "train", "did not finish within 16s", "No operator has taken up this PyTorchJob")


@pytest.mark.chaos
def test_ctrl_c_leaves_nothing(bare_researcher, drill):
    store = open_store(bare_researcher.bucket)
    with bare_researcher.start(*DRILL, *ONE_POD) as process:
        wait_for(lambda: any("/disturbed/attempts/" in key for key in store.sizes()), "the second run", SECONDS, 1)
        process.send_signal(signal.SIGINT)
        assert process.wait(SECONDS) == 130
    assert "The drill was interrupted" in process.output()
