import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

from genk8s.submission.requirements import resolve_requirements
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import requirements
from genk8s_trainers.family.requirements import use_requirements
from genk8s_trainers.family.requirements_lock import Lock, Package, latest_lock, upload_lock
from tests.support.package_index import PackageIndex
from tests.support.programs import ROOT

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def index(monkeypatch, tmp_path):
    monkeypatch.setattr(requirements, "PAUSES_SECONDS", (0,))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GENK8S_CACHE", str(tmp_path / "cache"))
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, os.environ.get(name, ""))
    with PackageIndex() as served:
        served.configure(monkeypatch)
        yield served


def stored(tmp_path, name="tool", version="1.0", python=PYTHON, index=None):
    lock = Lock("", python, [Package(name, version, "", [], [name])], index or {})
    return upload_lock(lock, str(tmp_path / "run"), is_latest=True)


def test_a_later_pod_and_its_children_get_the_locked_versions(index, tmp_path):
    files = {"tool.py": "def main():\n import part, built, inner\n print(part.VERSION, built.VERSION)"}
    files |= {"tool.pth": "outer", "outer/inner.py": ""}
    index.add("tool", requires=["part", "built", "torch"], files=files, scripts={"tool": "tool:main"})
    index.add("part")
    index.add_source("built", "3.0")
    (tmp_path / "requirements.txt").write_text("tool")
    lock = resolve_requirements(tmp_path / "requirements.txt", None, "base")
    url = upload_lock(lock, str(tmp_path / "run"), is_latest=True)
    index.add("part", "2.0")
    index.requests.clear()

    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(use_requirements, [url] * 3))
    assert index.requests.count("/files/part-1.0-py3-none-any.whl") == 1
    assert metadata.version("part") == "1.0"
    assert str(folder / "outer") in sys.path
    assert subprocess.check_output(["tool"], text=True) == "1.0 3.0\n"


def test_the_files_hashes_are_checked_in_the_pod(index, tmp_path, caplog):
    url = index.add("tool", requires=["torch"])
    (tmp_path / "requirements.txt").write_text(f"tool==1.0 \\\n --hash=sha256:{index.digest(url)}")
    lock = resolve_requirements(tmp_path / "requirements.txt", None, "base")
    index.add("tool", files={"tool.py": "changed = True"})
    with pytest.raises(UserError, match="HASHES"):
        use_requirements(upload_lock(lock, str(tmp_path / "run"), is_latest=True))
    assert "Trying again" in caplog.text


def test_an_outage_is_retried_and_is_not_the_users_mistake(index, tmp_path):
    index.add("tool")
    index.failures, index.failure_status = 3, 503
    with pytest.raises(Genk8sError, match="could not get") as failure:
        use_requirements(stored(tmp_path))
    assert not isinstance(failure.value, UserError)
    assert not [path for path in (tmp_path / "cache/requirements").iterdir() if path.is_dir()]
    assert (use_requirements(stored(tmp_path)) / "tool.py").exists()
    assert index.failures == 0


def test_the_pods_own_index_gives_the_password(index, tmp_path, monkeypatch, caplog):
    index.add("tool")
    index.login = "me:sesame"
    url = stored(tmp_path, index={"index-url": [index.url]})
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:barley@"))
    with pytest.raises(UserError, match="--secret") as refusal:
        use_requirements(url)
    assert "barley" not in caplog.text + refusal.value.args[0]
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:sesame@"))
    assert (use_requirements(url) / "tool.py").exists()


def test_the_locks_index_is_used(index, tmp_path):
    with PackageIndex() as other:
        other.add("tool")
        assert (use_requirements(stored(tmp_path, index={"extra-index-url": [other.url]})) / "tool.py").exists()


def test_a_version_that_is_gone_is_not_replaced(index, tmp_path):
    index.add("tool", "2.0")
    with pytest.raises(UserError, match=rf"tool===1.0.*\n.*GENK8S_IMAGE_PYTHON={PYTHON}"):
        use_requirements(stored(tmp_path, python="3.99"))


def test_what_the_images_torch_needs_is_kept(index, tmp_path, caplog):
    assert not list(use_requirements(stored(tmp_path, "sympy", "0.1")).iterdir())
    assert "needs its own sympy" in caplog.text


def test_a_changed_lock_is_refused(index, tmp_path):
    lock = Path(stored(tmp_path))
    lock.write_text(lock.read_text().replace("1.0", "2.0"))
    with pytest.raises(UserError, match="not the lock that was submitted"):
        use_requirements(str(lock))


def test_a_lock_of_version_1_opens_and_keeps_its_name():
    run = ROOT / "tests/stored/requirements-v1"
    lock = latest_lock(str(run))
    assert lock.packages == [Package("tool", "1.0", "", [], ["tool"])]
    assert (run / lock.key).read_bytes() == lock.content
