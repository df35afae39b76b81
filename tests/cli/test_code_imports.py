import pytest

from genk8s.submission.image_contents import modules_among
from genk8s.submission.imports import check_imports
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.code_bundle import pack_code
from genk8s_trainers.family.requirements_lock import Lock, Package
from tests.support.programs import ROOT


@pytest.fixture
def check(tmp_path):
    def call(source, others=None, image="base", packages=()):
        for name, text in {"jobs/train.py": source, **(others or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        check_imports(pack_code(tmp_path), "./jobs/train.py:Mine", image, Lock("", "3.12", list(packages), {}))

    return call


@pytest.mark.parametrize(
    "source",
    [
        "import os\nimport absent.part",
        "import os\nfrom absent import *",
        "class Mine:\n def build_model(self): import absent",
        "def main():\n import absent\nif __name__ == '__main__':\n main()",
    ],
)
def test_an_import_that_must_fail_is_refused(check, source):
    with pytest.raises(UserError, match=r"jobs/train.py imports absent on line 2.*\n.*--requirements"):
        check(source)


def test_the_users_modules_are_followed(check):
    others = {"jobs/beside.py": "import lab.nets", "lab/__init__.py": "", "lab/nets.py": "from . import data"}
    with pytest.raises(UserError, match=r"lab/data.py imports cv2 on line 2.*\n.*opencv-python-headless, scikit-learn"):
        check("import beside", others | {"lab/data.py": "import beside\nimport cv2\nimport sklearn"})


def test_a_module_that_is_not_uploaded_is_missing(check):
    with pytest.raises(UserError, match=r"imports local on line 1.*\n.*git-ignored"):
        check("import local", {"jobs/local.py": "", ".gitignore": "local.py"})


@pytest.mark.parametrize(
    "source",
    [
        "from __future__ import annotations\nimport json, PIL.Image, yaml, torch, genk8s_trainers, google.protobuf",
        "try:\n import absent, optional\nexcept (OSError, ImportError):\n import fallback",
        "import typing\nif typing.TYPE_CHECKING:\n import absent",
        "import contextlib\nwith contextlib.suppress(ImportError):\n import absent",
        "import tested",
        "import cv2",
        "this is not Python",
    ],
)
def test_what_can_run_passes_in_silence(check, capsys, source):
    others = {"optional.py": "import absent", "tested.py": "if __name__ == '__main__':\n import absent"}
    check(source, others, packages=[Package("opencv-python", "1", "", [], ["cv2"])])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        "def plot():\n import absent",
        "import os\nif os.getenv('FAST'):\n import absent",
        "def log(on):\n if not on: return\n import absent\nlog(False)",
        "import sys\nsys.path.append('/data/lib')\nimport absent",
    ],
)
def test_an_import_that_may_not_fail_gets_a_warning(check, capsys, source):
    check(source)
    assert "warning: jobs/train.py imports absent" in capsys.readouterr().err


def test_each_image_has_its_own_modules(check, capsys):
    check("import sklearn", image="vq")
    check("import sklearn", packages=[Package("from-source", "1", "", [], None)])
    check("import sklearn", image=None)
    assert "not checked" in capsys.readouterr().err
    with pytest.raises(UserError, match="sklearn"):
        check("import sklearn")


@pytest.mark.parametrize("family", ["ebm", "flowsr", "jump", "mira", "randar", "vq"])
def test_real_code_is_not_refused_on_its_image(family):
    code = pack_code(ROOT / "trainers")
    entry = f"genk8s_trainers/families/{family}/task.py"
    assert entry in code.names
    check_imports(code, entry, family, None)


def test_the_modules_of_a_wheel():
    files = ["a/b.py", "c.py", "d.cpython-312-x86_64-linux-gnu.so", "x-1.data/purelib/e/f.py", "x-1.dist-info/RECORD"]
    assert modules_among([*files, "x.libs/g.so"]) == ["a", "c", "d", "e"]
    assert "inner" in modules_among(["x.pth", "outer/inner/__init__.py"])
