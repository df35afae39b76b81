import os
import signal

import pytest
from hypothesis import settings

from tests.support.isolation import isolate
from tests.support.minio import start_minio
from tests.support.proxy import start_proxy

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A shell's `&` starts pytest deaf to Ctrl-C, which every process of a test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A gloo thread that wakes up spins on a lock of the thread that it has just displaced. With more ranks than cores that
# wastes a third of the time. Under this policy, which every process of a test inherits, no thread displaces another.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("home"))
        # Tests run side by side, and threads that wait for a core are far slower than none.
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with start_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URL of an empty bucket, with the environment set to reach it."""
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.new_bucket()


@pytest.fixture
def proxy(minio, bucket, monkeypatch):
    """Puts a proxy whose `rule` a test may set between `bucket` and everything that the test starts."""
    with start_proxy(minio.endpoint) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture
def new_job(tmp_path):
    """Makes a `Job`, whose processes end with the test."""
    from tests.support.job import Job

    jobs = []

    def make(out, *overrides, **options):
        jobs.append(Job(tmp_path / f"job-{len(jobs)}", out, *overrides, **options))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    """An unused place in each kind of store."""
    return str(tmp_path / "run") if request.param == "folder" else f"{request.getfixturevalue('bucket')}/runs/a"


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """A trained run that also keeps its first step. Tests may add evaluations to it, but nothing else."""
    from tests.support.painter import PAINTER, write_images
    from tests.support.training import train

    folder = tmp_path_factory.mktemp("painted")
    source = write_images(folder / "images", 100)
    train(folder / "run", f"data.path={source}", "data.held_out=0.2", "checkpoint.keep_steps=1", family=PAINTER)
    return folder / "run"
