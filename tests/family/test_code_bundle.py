"""What `--code` uploads, and that the pods find the family in it."""

import os
import shutil
import subprocess
import sys

import pytest

from genk8s_trainers.errors import UserError
from genk8s_trainers.family import code_bundle
from genk8s_trainers.family.code_bundle import pack_code, reference_in, upload_code, use_code
from genk8s_trainers.store import open_store
from tests.data.preparing import write_files

FILES = [
    "a.py",
    "a.log",
    "keep.log",
    "data/x",
    "lib/data/x",
    "lib/b.py",
    "lib/b.tmp",
    "lib/c.log",
    "é f.py",
    "out/k.py",
]
IGNORE = "# logs\n*.log\n!keep.log\n/data\nout/\n!out/k.py\n"


@pytest.fixture
def project(tmp_path):
    files = {".gitignore": IGNORE.encode(), "lib/.gitignore": b"*.tmp\n!c.log\n"}
    return write_files(tmp_path / "project", dict.fromkeys(FILES, b"x") | files)


@pytest.mark.parametrize("below", ["", "lib"])
def test_it_packs_what_git_would(project, below):
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": str(project.parent)}
    subprocess.run(["git", "init", "-q", project], check=True, env=environment)
    write_files(project, {".git/info/exclude": b"b.py\n", "lib/d.log": b"x"})
    command = ["git", "ls-files", "-z", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=project / below, capture_output=True, text=True, env=environment).stdout
    assert sorted(pack_code(project / below).names) == sorted(listed.split("\0")[:-1])


def test_a_gitignore_saved_on_windows_means_the_same_or_is_refused(project):
    expected = pack_code(project).names
    (project / ".gitignore").write_bytes(IGNORE.removeprefix("# logs\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert pack_code(project).names == expected
    (project / ".gitignore").write_bytes(IGNORE.encode("utf-16"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        pack_code(project)


def test_secrets_environments_runs_and_times_make_no_difference(project):
    before = pack_code(project)
    extra = [".env", "lib/.env.local", ".aws/credentials", "env/pyvenv.cfg", "__pycache__/a.pyc", "runs/a/run.json"]
    write_files(project, dict.fromkeys([*extra, "runs/a/attempts/1"], b"x"))
    (project / ".#a.py").symlink_to("nobody@editor")
    os.utime(project / "a.py", (0, 0))
    assert pack_code(project) == before
    (project / "a.py").write_text("y")
    assert pack_code(project).key != before.key


def test_a_file_named_as_a_runs_does_not_hide_code(project):
    write_files(project, {"lib/run.json": b"{}"})
    assert "lib/b.py" in pack_code(project).names


def test_too_much_is_refused_unread(project, monkeypatch):
    with (project / "weights.pt").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(UserError, match=r"over 32 MiB.*weights\.pt\.\n.*\.gitignore"):
        pack_code(project)
    monkeypatch.setattr(code_bundle, "MAX_FILES", 3)
    with pytest.raises(UserError, match="over 3 files"):
        pack_code(project)


def test_what_the_pods_would_lack_is_refused(project, tmp_path):
    packed = pack_code(project)
    assert reference_in(packed, project, f"{project}/lib/../a.py:A") == "./a.py:A"
    with pytest.raises(UserError, match="gitignore lists it"):
        reference_in(packed, project, f"{project}/out/k.py:A")
    with pytest.raises(UserError, match="not inside"):
        reference_in(packed, project / "lib", f"{project}/a.py:A")
    (project / "link.py").symlink_to(write_files(tmp_path, {"outside.py": b"x"}) / "outside.py")
    with pytest.raises(UserError, match=r"link\.py links"):
        pack_code(project)


def test_a_pod_finds_the_family_and_its_packages(bucket, tmp_path):
    family = "from genk8s_trainers import config, family\nfrom shared import NAME\nfrom beside import TEXT\n"
    family += "F = family.Family(NAME, TEXT, config.Config, '', None, '')"
    files = {"models/f.py": family.encode(), "models/beside.py": b"TEXT = 'Mine'"}
    project = write_files(tmp_path / "project", files | {"shared/__init__.py": b"NAME = 'mine'"})
    url = upload_code(pack_code(project), f"{bucket}/runs/a")
    shutil.rmtree(project)
    script = (
        "import sys; from genk8s_trainers.family import code_bundle, find_family; code_bundle.use_code(sys.argv[1])\n"
    )
    script += "print(find_family('./models/f.py:F').name)"
    assert subprocess.check_output([sys.executable, "-c", script, url], text=True, cwd=tmp_path) == "mine\n"

    open_store(bucket).write(url.removeprefix(f"{bucket}/"), pack_code(tmp_path).archive)
    with pytest.raises(UserError, match="not the code that was submitted"):
        use_code(url)


def test_a_projects_package_hides_an_installed_one_but_not_the_standard_library(tmp_path):
    family = "from genk8s_trainers import config, family\nfrom pytest import NAME\nfrom colorsys import rgb_to_hsv\n"
    family += "F = family.Family(NAME, '', config.Config, '', None, '')"
    write_files(tmp_path, {"models/f.py": family.encode(), "pytest/__init__.py": b"NAME = 'mine'", "colorsys.py": b""})
    script = "from genk8s_trainers.family import find_family; print(find_family('./models/f.py:F').name)"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True, cwd=tmp_path) == "mine\n"
