"""What `submit` learns from a user's task before it creates a job."""

import pytest

from genk8s.submission.checks import own_task
from genk8s.submission.checks.store import check_run_and_data
from genk8s.submission.manifests import worker_template
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.requirements_lock import Lock, latest_lock, upload_lock
from genk8s_trainers.runs import Run
from tests.cli.submission.plans import plan
from tests.support.programs import ROOT, invoke
from tests.support.training import train

FAMILIES = ROOT / "tests/engine/own_families.py"


@pytest.fixture
def check(tmp_path, bucket):
    def run(method):
        (tmp_path / "mine.py").write_text(f"{FAMILIES.read_text()}\n\nclass Mine(Plain):\n    def {method}\n")
        submission = plan(family=f"{tmp_path}/mine.py:Mine", code=str(tmp_path), out=f"{bucket}/run")
        job = submission.job
        return list(check_run_and_data(job.spec, job.defaults, worker_template(submission.objects)))

    return run


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("load_data(self): return iter([1])", "only iterable"),
        ("build_optimizer(self, model): return torch.optim.SGD(model.first.parameters())", "second.weight"),
    ],
)
def test_a_sure_mistake_is_refused(check, bucket, method, words):
    with pytest.raises(UserError, match=words):
        check(method)
    assert Run(f"{bucket}/run").store.sizes() == {}


def test_data_that_only_the_pods_have_are_no_mistake(check):
    assert check("load_data(self): return torch.load('/volume/data.pt')") == []


def test_the_trial_changes_no_file(check, tmp_path):
    (tmp_path / "cache").write_text("whole")
    assert check(f"load_data(self): open('{tmp_path}/cache', 'w'); return iter([1])") == []
    assert (tmp_path / "cache").read_text() == "whole"


def test_a_long_trial_is_given_up(check, monkeypatch):
    monkeypatch.setattr(own_task, "_SECONDS", 0.1)
    assert check("load_data(self): __import__('time').sleep(3600); return iter([1])") == []


def test_a_task_without_a_sampler_is_refused_a_sample_job():
    with pytest.raises(UserError, match="no `sample` method"):
        invoke("submit", "sample", "s3://a/run", "--family", f"{FAMILIES}:Plain", "--code", FAMILIES.parent)


def test_a_fork_keeps_the_runs_packages(tmp_path):
    train(tmp_path / "run", "train.stop_at=1")
    lock = Lock("digest", "3.12", [], {"index-url": ["https://example.com/simple"]})
    upload_lock(lock, str(tmp_path / "run"), is_latest=True)
    invoke("fork", tmp_path / "run", "--out", tmp_path / "fork")
    assert latest_lock(str(tmp_path / "fork")) == lock
