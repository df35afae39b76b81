"""`submit prepare|sample|eval` and `--code`, as far as the desk decides them."""

from unittest import mock

import pytest

from genk8s.submission import creation, scheduler
from genk8s.submission.checks.store import check_run_and_data
from genk8s.submission.defaults import Defaults
from genk8s.submission.manifests import worker_template
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import open_store
from tests.cli.submission.plans import as_the_kubelet_passes
from tests.support.programs import invoke
from tests.support.training import copy_toy, train


@pytest.fixture
def submit(bucket, minio, tmp_path, monkeypatch):
    """Submits with the store's checks and the upload, and returns the objects and the workers' container."""
    defaults, created = Defaults(bucket=bucket, endpoint=minio.endpoint, image_registry="r", image_tag="1"), []

    def check(cluster, submission):
        assert not list(check_run_and_data(submission.job.spec, defaults, worker_template(submission.objects)))

    monkeypatch.setattr(scheduler, "Cluster", lambda *_: mock.Mock(namespace="ml"))
    monkeypatch.setattr(Defaults, "read", lambda _: defaults)
    monkeypatch.setattr(scheduler, "_check", check)
    monkeypatch.setattr(creation, "create", lambda _, objects: created.append(objects))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    copy_toy(tmp_path / "mine")
    (tmp_path / "mine/model.py").write_text("from toy import Toy\n\nclass Sent(Toy): ...\n")

    def run(line):
        invoke("submit", *line.replace("B/", f"{bucket}/").split(), "--name", "j")
        container = worker_template(created[-1])["spec"]["containers"][0]
        words = " ".join(map(as_the_kubelet_passes, container["args"])).replace(bucket, "B")
        return created[-1], container["image"], words

    return run


def test_prepare_is_a_plain_job_that_writes_where_training_looks(submit, bucket):
    open_store(bucket).write("raw/$(HOME)/a.png", b"x")
    (job, _policy), image, words = submit("prepare randar B/raw/$(HOME) --nodes 4 --gpus 8 data.held_out=0")
    assert (job["kind"], job["spec"]["completions"], image) == ("Job", 4, "r/genk8s-randar:1")
    assert job["metadata"]["annotations"]["genk8s.io/task"] == "prepare"
    assert "genk8s.io/run" not in job["metadata"]["annotations"]
    assert words.startswith("-m genk8s_trainers.batch prepare B/raw/$(HOME) data.held_out=0 --family randar --procs 8")
    assert words.endswith("--out B/data/imagenet-llamagen-adm-256_codes")


def test_prepare_takes_several_sources_and_checks_each(submit, bucket):
    for key in ("raw/a.png", "day=2/b.png"):
        open_store(bucket).write(key, b"x")
    assert " prepare B/raw B/day=2 data.held_out=0 " in submit("prepare randar B/raw data.held_out=0 B/day=2")[2]
    with pytest.raises(UserError, match=r"nothing at .*/absent"):
        submit("prepare randar B/raw B/absent")


def test_code_goes_to_the_run_unless_the_run_is_dry(submit, bucket):
    store = open_store(bucket)
    shown = invoke("submit", "mine/model.py:Sent", "--code", "mine", "--dry-run")
    assert "uploads no code" in shown.stderr and not store.sizes()
    objects, image, words = submit("mine/model.py:Sent --code mine --nodes 2")
    (key,) = store.sizes()
    assert key.startswith("runs/j/code/") and image == "r/genk8s-base:1"
    assert "launcher ./model.py:Sent " in words and words.endswith(f"--out B/runs/j --code B/{key}")
    assert "--code" not in objects[1]["spec"]["template"]["spec"]["containers"][0]["args"]


def test_sample_and_eval_take_the_family_from_the_run(submit, bucket):
    train(f"{bucket}/runs/a", "train.steps=2", family="randar", preset="tiny")
    _, image, words = submit("sample B/runs/a --count 500 --step 2 sample.seed=1")
    assert image == "r/genk8s-randar:1"
    assert "sample B/runs/a sample.seed=1 --family randar --step 2 --count 500" in words
    assert words.endswith("--out B/runs/a/samples/j")
    for line, reason in {
        "eval B/runs/a --step best": "no best checkpoint",
        "eval B/runs/a --step 1": "no good checkpoint of step 1",
        "eval B/runs/a eval.cont=9": r"Did you mean 'eval\.count'",
        "eval B/runs/a eval.encoder=/models/dino": "pods do not have /models/dino",
        "eval B/runs/a eval.inception=B/weights/none.pth": "nothing at",
        "sample B/runs/a --prompt cat": "takes no prompt",
        "eval B/runs/a --family vq": "run of randar, not of vq",
        "sample B/runs/a --input cat.png sample.box=0,0,4,4": r"pods do not have cat\.png",
    }.items():
        with pytest.raises(UserError, match=reason):
            submit(line)


def test_runs_to_sample_with_are_checked_at_the_desk(submit, bucket):
    for name, schedule in {"a": "linear", "b": "linear", "c": "squaredcos_cap_v2"}.items():
        settings = "train.steps=1", "preview.every_steps=0", f"diffusion.noise_schedule={schedule}"
        train(f"{bucket}/runs/{name}", *settings, family="ebm")
    *_, words = submit("sample B/runs/a --with B/runs/b --with B/runs/a")
    assert "--family ebm --with B/runs/b --with B/runs/a " in words
    for line, reason in {
        "sample B/runs/a --with B/runs/c": "diffusion.noise_schedule",
        "sample B/runs/a --with B/runs/none": "no run",
        "sample B/runs/a --with /runs/b": "pods do not have /runs/b",
        "eval B/runs/a --with B/runs/b": "--with means nothing",
    }.items():
        with pytest.raises(UserError, match=reason):
            submit(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("prepare randar", "FAMILY SOURCE"),
        ("prepare randar B/none", "nothing at .*/none.*SOURCE"),
        ("prepare randar /images", "pods do not have /images"),
        ("prepare randar B/raw --preset tiny", "--out"),
        ("prepare randar B/raw --kind trainjob", "plain Job"),
        ("prepare randar B/raw --via helm", "--via"),
        ("eval B/none", "no run"),
        ("eval ./runs/a", "cannot see"),
        ("eval B/runs/a --count 5", "--count"),
        ("randar --step 5", "--step"),
        ("randar --code mine", "file.py:Name"),
        ("mine/model.py:Sent", "Add --code"),
        ("mine/model.py:Sent --code nowhere", "not a folder"),
        ("mine/model.py:Sent --code mine width=wide", "whole number"),
        ("mine/model.py:Sent --code mine --out /runs/a --volume v:/runs", "s3://"),
    ],
)
def test_mistakes_fail_at_the_desk_and_upload_nothing(submit, bucket, line, words):
    with pytest.raises(UserError, match=words):
        submit(line)
    assert not open_store(bucket).sizes()


def test_a_sweep_is_a_plain_job_that_ends_with_its_first_pod(submit, bucket, tmp_path):
    (tmp_path / "base.yaml").write_text("width: 3\noptim: {lr: 0.5}")
    search = "--vary optim.lr=0.1,0.2 --vary track.wandb_project=$(HOME),b --metric error --maximize --halving"
    line = f"sweep mine/model.py:Sent {search} --code mine --config base.yaml --nodes 4 --gpus 2"
    (job, _policy), _, words = submit(line)
    assert (job["kind"], job["spec"]["parallelism"]) == ("Job", 4)
    assert job["spec"]["successPolicy"] == {"rules": [{"succeededIndexes": "0"}]}
    assert job["metadata"]["annotations"]["genk8s.io/run"] == f"{bucket}/runs/j"
    assert words.startswith(
        "-m genk8s_trainers.sweeps ./model.py:Sent width=3 metrics.port=null --vary=optim.lr=0.1,0.2 "
        "--vary=track.wandb_project=$(HOME),b --metric=error --seed=0 --maximize --halving --name j --job-id "
    )
    assert " --procs 2 --grace 115 --gpus 2 --out B/runs/j --code B/runs/j/code/" in words


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sweep mine/model.py:Sent --code mine --vary width=2,3 --metric eror", "Did you mean 'error'"),
        ("sweep randar --preset tiny --vary optim.lr=0.1,0.2 --metric eval/fd_dino", "Did you mean 'eval/fd_dinov2'"),
        ("sweep randar --preset tiny --vary optim.lr=0.1,x --metric loss", "optim.lr must be a number"),
        ("sweep randar --preset tiny --vary init.path=null,B/none --metric loss", "nothing at .*none"),
        ("sweep randar --preset tiny --vary train.global_batch=16,2 --metric loss --gpus 4", "without a sample"),
        ("randar --preset tiny --vary optim.lr=0.1,0.2", "--vary means nothing"),
        ("sweep", "Write it as"),
        ("mine/model.py:Sent --code mine eval.every_steps=5 checkpoint.keep_best=eror", "mean 'eval/error'"),
    ],
)
def test_a_mistake_in_a_sweep_or_a_score_is_refused_before_a_pod_starts(submit, line, words):
    with pytest.raises(UserError, match=words):
        submit(line)
