import os
from pathlib import Path

import pytest

from tests.support.programs import program


@pytest.fixture(autouse=True)
def _helm_on_the_path(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PATH", f"{Path(program('helm')).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"HELM_{name}_HOME", str(tmp_path_factory.getbasetemp() / "helm"))
