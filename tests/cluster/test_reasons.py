"""Each cause for which a job waits or fails, provoked for real."""

import pytest

from genk8s_trainers.runs import Run
from tests.support.programs import assert_refused

pytestmark = pytest.mark.cluster
# All tests share one node, so those that depend on its number of GPUs run one after the other.
counts_gpus = pytest.mark.xdist_group("gpus")


def test_no_operator(bare_researcher, needs_kind):
    needs_kind("pytorchjob", "trainjob")
    for kind in ("pytorchjob", "trainjob"):
        bare_researcher.submit(kind, "--nodes", "1", "--kind", kind)
    assert "Kubeflow training operator" in bare_researcher.why("pytorchjob", "No operator has taken up this PyTorchJob")
    assert "Kubeflow Trainer" in bare_researcher.why("trainjob", "No operator has taken up this TrainJob")

    logs = bare_researcher.genk8s("logs", "pytorchjob")
    assert logs.stdout == ""
    assert "No operator" in logs.stderr
    assert_refused(bare_researcher.genk8s("status", "trainjb", check=False), "Did you mean 'trainjob'?")
    asked = {"_GENK8S_COMPLETE": "complete_bash", "COMP_CWORD": "2"}
    assert bare_researcher.genk8s(COMP_WORDS="genk8s status ", **asked).stdout.split() == ["pytorchjob", "trainjob"]
    assert bare_researcher.genk8s(COMP_WORDS="genk8s inspect py", **asked).stdout.split() == ["pytorchjob"]


@pytest.fixture
def eight_gpus(api):
    """The scheduler counts them, and pods get no device."""

    def offer(count):
        amount = {"nvidia.com/gpu": count}
        api.patch("nodes", None, "node/status", {"status": {"capacity": amount, "allocatable": amount}})

    offer("8")
    yield
    offer(None)


def submit_the_main_job(researcher, *flags):
    researcher.store.client().put_object(
        Bucket=researcher.bucket.removeprefix("s3://"),
        Key="data/imagenet-llamagen-adm-256_codes/index.json",
        Body=b"{}",
    )
    researcher.genk8s("submit", "randar", "--nodes", "4", "--gpus", "8", *flags)
    (job,) = researcher.json("list")
    return job["name"]


@counts_gpus
def test_the_bare_command_waits_for_its_gpus(researcher, needs_kind):
    needs_kind("pytorchjob")
    name = submit_the_main_job(researcher)
    assert "4 of 4 pods found no node with 8 free" in researcher.why(name, "Waiting for 32 GPUs")
    asked = researcher.pods(name)[0]["spec"]["containers"][0]["resources"]
    assert asked["requests"] == {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "30Gi", "nvidia.com/gpu": "8"}
    assert asked["limits"] == {"nvidia.com/gpu": "8"}


@counts_gpus
def test_too_few_gpus(researcher, needs_kind, eight_gpus, tmp_path):
    needs_kind("pytorchjob")
    # The one pod that is scheduled would find no device and leave, so it is made to wait as if it had them.
    waiting = "{name: worker, command: [sh, -c, 'trap exit TERM; sleep 600 & wait']}"
    (tmp_path / "wait.yaml").write_text(f"spec: {{containers: [{waiting}]}}")
    name = submit_the_main_job(researcher, "--cpu", "50m", "--memory", "1Gi", "--pod-patch", tmp_path / "wait.yaml")
    told = researcher.why(name, "Waiting for 24 GPUs")
    assert "3 of 4 pods found no node with 8 free" in told
    assert "state:       waiting" in told


@counts_gpus
def test_a_pod_without_its_gpus_does_not_train_and_its_node_is_named(bare_researcher, eight_gpus):
    arguments = ["--name", "blind", "--preset", "tiny", "--kind", "job", "--nodes", "1", "--gpus", "1", "--cpu", "50m"]
    bare_researcher.genk8s("submit", "randar", *arguments, "--memory", "1Gi")
    assert "Node node" in bare_researcher.why("blind", "should have 1 GPU, and torch finds 0")
    assert not Run(f"{bare_researcher.bucket}/runs/blind").attempts()


def test_a_bad_image(bare_researcher):
    bare_researcher.submit(
        "unpulled", "--nodes", "1", "--kind", "job", "--image", "localhost/genk8s-randar:no-such-tag"
    )
    assert "--pull-secret" in bare_researcher.why(
        "unpulled", "Cannot pull the image localhost/genk8s-randar:no-such-tag"
    )


def test_a_missing_secret(bare_researcher):
    bare_researcher.submit("keyless", "--nodes", "1", "--kind", "job", "--secret", "wandb", "--skip-checks")
    bare_researcher.why("keyless", "The Secret wandb is missing")


def test_a_missing_volume_and_no_fitting_node(bare_researcher):
    bare_researcher.submit("bare", "--nodes", "1", "--kind", "job", "--volume", "faces:/data", "--skip-checks")
    bare_researcher.submit("picky", "--nodes", "1", "--kind", "job", "--node-selector", "pool=none", "--skip-checks")
    bare_researcher.why("bare", "The volume claim faces is missing")
    assert "node affinity/selector" in bare_researcher.why("picky", "1 of 1 pod found no node")


@pytest.mark.parametrize("kind", ["pytorchjob", "job"])
def test_a_quota(researcher, needs_kind, kind):
    needs_kind(kind)
    researcher.create("resourcequotas", "small", spec={"hard": {"requests.memory": "100Mi"}})
    researcher.submit("greedy", "--nodes", "1", "--kind", kind, "--skip-checks")
    assert "limited: requests.memory=100Mi" in researcher.why("greedy", "A quota of the namespace holds pods back")


@pytest.mark.parametrize("kind", ["pytorchjob", "job"])
def test_out_of_memory_at_the_start(researcher, needs_kind, kind):
    needs_kind(kind)
    researcher.submit("cramped", "--nodes", "1", "--kind", kind, "--memory", "16Mi", "--skip-checks")
    researcher.why("cramped", "out of memory. Each pod's memory limit is 16Mi")


def test_out_of_memory_in_a_step(bare_researcher):
    large = ["train.global_batch=200000", "train.micro_batch=200000", "recovery.max_failures=1"]
    bare_researcher.submit("swollen", "--nodes", "1", "--kind", "job", "--memory", "700Mi", *large)
    bare_researcher.wait("swollen", lambda status: status.state == "failed")
    assert "--memory" in bare_researcher.why("swollen", "out of memory. Each pod's memory limit is 700Mi")
    assert bare_researcher.genk8s("status", "swollen", "--watch", check=False).returncode == 1


def test_a_mistake_that_only_the_pod_can_see(researcher, needs_kind):
    needs_kind("pytorchjob")
    arguments = ["--name", "locked", "--preset", "tiny", "--nodes", "2", "--gpus", "0", "--cpu", "50m", "--follow"]
    researcher.create("secrets", "wrong", stringData={"AWS_ACCESS_KEY_ID": "unknown-key"})
    result = researcher.genk8s("submit", "randar", *arguments, "--secret", "wrong", check=False)
    assert result.returncode == 2
    assert "The job locked failed" in result.stderr
    assert "refused the credentials" in result.stderr.splitlines()[-1]
    researcher.genk8s("cancel", "locked")
    assert researcher.leftovers("locked") == []
