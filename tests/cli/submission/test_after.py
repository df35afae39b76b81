"""What `submit --after` lets a job take before it exists, and which jobs get a supervisor."""

import dataclasses

import pytest
import yaml

from genk8s.submission.checks.queue import judge_quota
from genk8s.submission.checks.store import check_run_and_data
from genk8s.submission.defaults import Defaults
from genk8s.submission.earlier_jobs import Promise, linked
from genk8s.submission.manifests import to_yaml, worker_template
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import open_store
from tests.cli.submission.plans import SUPERVISED, container_of, plan, pod_of
from tests.support.programs import ROOT


@pytest.fixture
def check(bucket, minio):
    """Checks a job that follows `pack`, which prepares data/faces, and two that train runs/paint on that."""
    platform = Defaults(bucket=bucket, endpoint=minio.endpoint, image_registry="r")
    data, run = f"{bucket}/data/faces", f"{bucket}/runs/paint"
    paint = plan(f"data.path={data}", "train.steps=30", preset="tiny", out=run, defaults=platform)
    more = plan("train.steps=40", out=run, defaults=platform)
    promises = [
        Promise("more", run, "train", "randar", container_of(more)["args"][2:]),
        Promise("paint", run, "train", "randar", container_of(paint)["args"][2:]),
        Promise("pack", data, "prepare", "randar"),
    ]

    def run_checks(*overrides, **changes):
        submission = plan(defaults=platform, kind="job")
        changes = {
            key: value.replace("B/", f"{bucket}/") if key in ("source", "out") else value
            for key, value in changes.items()
        }
        overrides = [override.replace("B/", f"{bucket}/") for override in overrides]
        spec = dataclasses.replace(submission.job.spec, overrides=overrides, **changes)
        assert not list(check_run_and_data(spec, platform, worker_template(submission.objects), linked(promises)))

    return run_checks


def test_a_job_may_take_what_earlier_ones_have_yet_to_write(check, bucket):
    check("data.path=B/data/faces/")
    check("init.path=B/runs/paint", preset="tiny")
    # The main preset has no data here, so this passes only with the settings that the run will have.
    check("train.steps=60", out="B/runs/paint")
    check("eval.count=0", task="eval", source="B/runs/paint", step=40)
    check(task="sample", source="B/runs/paint")
    assert not open_store(bucket).sizes()


@pytest.mark.parametrize(
    ("overrides", "changes", "words"),
    [
        (["data.path=B/data/face"], {}, "nothing at .*/data/face\\."),
        (["data.path=B/data/faces2"], {}, "nothing at"),
        (["data.path=B/data/faces/train"], {}, "nothing at"),
        (["init.path=B/runs/paint/weights.pt"], {"preset": "tiny"}, "nothing at"),
        ([], {"task": "eval", "source": "B/runs/other"}, "no run"),
        ([], {"task": "eval", "source": "B/data/faces"}, "no run"),
        ([], {"task": "eval", "source": "B/runs/paint", "family": "vq"}, "trains randar"),
        ([], {"task": "eval", "source": "B/runs/paint", "step": 41}, "only to step 40"),
        ([], {"task": "eval", "source": "B/runs/paint", "step": "best"}, "checkpoint.keep_best"),
        (["eval.cont=9"], {"task": "eval", "source": "B/runs/paint"}, "Did you mean"),
        (["eval.count=9", "eval.encoder=B/weights/dino"], {"task": "eval", "source": "B/runs/paint"}, "nothing at"),
    ],
)
def test_all_else_is_still_refused(check, overrides, changes, words):
    with pytest.raises(UserError, match=words):
        check(*overrides, **changes)


def supervisor_of(submission):
    pods = (
        item["spec"]["template"]["spec"] for item in submission.objects if item["metadata"]["name"] == "r-supervisor"
    )
    return next(pods, None)


def test_only_the_supervisor_has_a_token_and_it_has_nothing_of_the_users():
    given = {"env": ["NOTE=mine"], "volumes": ["data:/data"], "secrets": ["wandb"], "service_account": "mine"}
    submission = plan(defaults=SUPERVISED, nodes="2", gpus=8, after=["pack/1"], **given)
    pod = supervisor_of(submission)
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("genk8s-supervisor", True)
    assert not any(word in str(pod) for word in ("mine", "secretRef", "persistentVolumeClaim", "nvidia.com/gpu"))
    assert to_yaml(submission.objects).count("automountServiceAccountToken: true") == 1


@pytest.mark.parametrize(
    ("given", "patience"),
    [
        ({"nodes": "2", "gpus": 8}, "1800"),
        ({"nodes": "2", "patience": 60}, "60"),
        ({"nodes": "2:4", "gpus": 8, "queue": "q"}, "0"),
        ({"nodes": "2", "gpus": 8, "patience": 0}, None),
        ({"nodes": "2", "gpus": 8, "queue": "q"}, None),
        ({"nodes": "1:4", "gpus": 8}, None),
        ({"nodes": "2"}, None),
    ],
)
def test_a_job_has_a_supervisor_only_if_that_has_work(given, patience):
    pod = supervisor_of(plan(defaults=SUPERVISED, **given))
    assert (pod and pod["containers"][0]["args"][-1]) == patience


def test_an_older_platform_refuses_only_what_was_asked_for():
    assert supervisor_of(plan(nodes="2", gpus=8)) is None
    for given in ({"after": ["pack/1"]}, {"patience": 60}):
        with pytest.raises(UserError, match=r"supervisor\.enabled"):
            plan(nodes="2", **given)
    with pytest.raises(UserError, match="--patience"):
        plan(defaults=SUPERVISED, nodes="2", patience=-1)


def test_the_example_queue_admits_the_bare_command_and_no_more():
    _, shared, _ = yaml.safe_load_all((ROOT / "k8s/prerequisites/kueue.yaml").read_text())
    spec = pod_of(plan(gpus=8, queue="training"))
    assert list(judge_quota(shared, spec, 4)) == []
    assert ["nvidia.com/gpu for 4 of the 5" in finding.message for finding in judge_quota(shared, spec, 5)] == [True]
    (warning,) = judge_quota(shared, pod_of(plan(queue="training", resources=["rdma/ib=1"])), 1)
    assert "no quota of rdma/ib" in warning.message
