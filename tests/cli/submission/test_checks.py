import dataclasses

import pytest

from genk8s.submission.checks.finding import Level
from genk8s.submission.checks.nodes import judge_fit
from genk8s.submission.checks.store import check_bucket, check_run_and_data
from genk8s.submission.defaults import Defaults
from genk8s.submission.manifests import worker_template
from genk8s_trainers.config.lpips import PUBLISHED_FILES
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.family.run_spec import resolve_run_spec
from genk8s_trainers.inference.load import create_run
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_attempt
from genk8s_trainers.store import open_store
from tests.cli.submission.plans import plan, pod_of

DATA = "data/imagenet-llamagen-adm-256_codes"


@pytest.fixture
def platform(bucket, minio):
    return Defaults(bucket=bucket, endpoint=minio.endpoint, image_registry="r")


def warnings_of(platform, *overrides, **given):
    submission = plan(*overrides, defaults=platform, kind="job", **given)
    findings = check_run_and_data(submission.job.spec, platform, worker_template(submission.objects))
    return [finding.message for finding in findings]


def test_the_data_must_be_in_the_bucket_and_the_check_leaves_nothing(platform):
    with pytest.raises(UserError, match=f"nothing at {platform.bucket}/{DATA}.*data.path"):
        warnings_of(platform)
    store = open_store(platform.bucket)
    store.write(f"{DATA}/index.json", b"{}")
    assert warnings_of(platform) == []
    assert list(store.sizes()) == [f"{DATA}/index.json"]


def test_missing_lpips_files_are_named_with_where_to_get_them_but_not_asked_of_prepare(platform):
    given, store = {"family": "vq", "preset": "demo"}, open_store(platform.bucket)
    store.write("raw/a.png", b"")
    work = plan("loss.lpips_weight=1", defaults=platform, kind="job", **given).job.spec
    preparing = dataclasses.replace(work, task="prepare", source=f"{platform.bucket}/raw")
    assert list(check_run_and_data(preparing, platform, {})) == []
    for name, source in (("vgg", "Download https"), ("channels", "pip download")):
        with pytest.raises(UserError, match=f"nothing at .*{source}.* into {platform.bucket}/weights"):
            warnings_of(platform, "loss.lpips_weight=1", **given)
        store.write(f"weights/{PUBLISHED_FILES[name]}", b"")
    assert warnings_of(platform, "loss.lpips_weight=1", **given) == []


def test_a_path_must_be_on_a_volume(platform, tmp_path):
    with pytest.raises(UserError, match="The pods do not have"):
        warnings_of(platform, f"data.path={tmp_path}")
    assert warnings_of(platform, "data.path=/data/codes", volumes=["data:/data:ro"]) == []


def test_a_missing_bucket_and_wrong_keys_are_mistakes(platform, monkeypatch):
    with pytest.raises(UserError, match="no bucket 'missing'"):
        warnings_of(platform, preset="tiny", out="s3://missing/a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="refused the credentials"):
        warnings_of(platform, preset="tiny")
    assert [finding.level for finding in check_bucket(platform)] == [Level.FAILED]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "no S3 credentials"),
        ({"AWS_ENDPOINT_URL": None}, "set AWS_ENDPOINT_URL"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "Check that the store is up"),
    ],
)
def test_a_desk_without_access_gets_one_warning(platform, minio, monkeypatch, changes, words):
    # Should the check not hold back where it must, it meets our server and not AWS.
    monkeypatch.setattr("botocore.configprovider.ConfiguredEndpointProvider.provide", lambda _: endpoint)
    endpoint = changes.get("AWS_ENDPOINT_URL") or minio.endpoint
    for name, value in changes.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    [warning] = warnings_of(platform)
    assert f"{platform.bucket}/runs/r and {platform.bucket}/{DATA} could not be checked" in warning
    assert words in warning


def test_a_live_run_is_refused_until_its_attempt_ends(platform):
    config = find_family("randar").resolve("tiny")
    attempt = begin_attempt(Run(f"{platform.bucket}/runs/r"), "randar", config, "elsewhere", 1, 0.0)
    with pytest.raises(UserError, match="Something is training"):
        warnings_of(platform, preset="tiny")
    attempt.end(Cause.PREEMPTED, None)
    assert warnings_of(platform, preset="tiny") == []


def test_another_familys_run_is_refused(platform):
    Run(f"{platform.bucket}/runs/r").create("jump")
    with pytest.raises(UserError, match="a run of jump"):
        warnings_of(platform, preset="tiny")


def test_a_fork_keeps_its_own_settings_at_the_desk_and_in_the_pod(platform):
    out = f"{platform.bucket}/runs/fork"
    config = find_family("randar").resolve("tiny", None, ["train.global_batch=4096"])
    create_run(Run(out), "randar", config, {}, {})
    # The main preset has no data here, and too few samples for so many processes.
    assert warnings_of(platform, out=out, nodes="256", gpus=8) == []
    assert "--preset" not in pod_of(plan(out=out, kind="job"))["containers"][0]["args"]
    assert resolve_run_spec("randar", None, None, [], out, default_preset="main").config == config
    new = resolve_run_spec("randar", None, None, [], f"{out}-not", default_preset="main")
    assert new.config == find_family("randar").resolve("main")


def node(gpus=0, taint=None, **labels):
    allocatable = {"cpu": "15500m", "memory": "65011712Ki", "ephemeral-storage": "18Gi"}
    if gpus:
        allocatable = {"cpu": "63500m", "memory": "480Gi", "ephemeral-storage": "400Gi", "nvidia.com/gpu": str(gpus)}
    taints = [{"key": taint, "value": "ml", "effect": "NoSchedule"}] if taint else []
    return {"metadata": {"labels": labels}, "spec": {"taints": taints}, "status": {"allocatable": allocatable}}


@pytest.mark.parametrize(
    ("nodes", "given", "level", "words"),
    [
        ([node(8), node(8)], {"gpus": 4}, Level.OK, "room for 4"),
        ([node(8, "nvidia.com/gpu")] * 2, {"gpus": 8}, Level.OK, "room for 2"),
        ([node(8, "node.kubernetes.io/not-ready")] * 2, {"gpus": 8}, Level.OK, "room for 2"),
        ([node(8, "team")] * 2, {"gpus": 8, "tolerations": ["team=ml"]}, Level.OK, "room for 2"),
        ([node()], {"gpus": 8}, Level.WARNING, "No node has GPUs"),
        ([], {}, Level.WARNING, "no nodes"),
        ([node(8), node()], {"gpus": 8}, Level.WARNING, "--nodes 1:2"),
        ([node(4), node()], {"gpus": 8}, Level.FAILED, "more than 4. Lower --gpus"),
        ([node()], {"cpu": "16"}, Level.FAILED, "more than 15.5. Lower --cpu"),
        ([node()], {"memory": "64Gi"}, Level.FAILED, "more than 62.0Gi. Lower --memory"),
        ([node()], {"resources": ["ephemeral-storage=20Gi"]}, Level.FAILED, "18.0Gi. Lower it with --resource"),
        ([node(8)], {"gpus": 8, "resources": ["rdma/ib=1"]}, Level.FAILED, "rdma/ib"),
        ([node(pool="a")], {"node_selector": ["pool=b"]}, Level.FAILED, "pool=b"),
        ([node(8, "team")], {"gpus": 8, "tolerations": ["team=x"]}, Level.FAILED, "--toleration team=ml:NoSchedule"),
    ],
)
def test_whether_a_pod_fits(nodes, given, level, words):
    spec = pod_of(plan(kind="job", **given))
    finding = judge_fit(nodes, spec, 2, may_change=False)
    assert finding.level == level
    assert words in finding.message
    assert judge_fit(nodes, spec, 2, may_change=True).level != Level.FAILED
