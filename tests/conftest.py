import pytest
from hypothesis import settings

from tests.support.isolation import isolate
from tests.support.minio import start_minio

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("home"))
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


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    """An unused place in each kind of store."""
    return str(tmp_path / "run") if request.param == "folder" else f"{request.getfixturevalue('bucket')}/runs/a"
