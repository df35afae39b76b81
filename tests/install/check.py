"""genk8s in new environments outside the checkout. It downloads packages, so only `make test-install` collects it.

DEMO names families whose demo is also trained, each with its own extra, and DEMO_SETTINGS overrides their settings.
"""

import json
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml

from genk8s_trainers.family import family_names, find_family
from tests.support.programs import ROOT, assert_refused, program

PINNED = ("--quiet", "--no-compile", "--constraint", ROOT / "requirements.lock")


class Environment:
    def __init__(self, folder, requirement):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True, with_pip=True)
        (folder / "venv/bin/helm").symlink_to(program("helm"))
        self.run("pip", "install", *PINNED, requirement)

    def run(self, *command, check=True):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        others = [part for part in variables["PATH"].split(os.pathsep) if Path(part) != Path(sys.executable).parent]
        variables["PATH"] = os.pathsep.join([str(self.folder / "venv/bin"), *others])
        result = subprocess.run(list(map(str, command)), cwd=self.folder, env=variables, capture_output=True, text=True)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def train_and_sample(self, family, preset, *settings):
        run = f"runs/{family}-{preset}"
        self.run("genk8s", "run", family, "--preset", preset, "--out", run, "metrics.port=null", *settings)
        assert json.loads(self.run("genk8s", "inspect", run, "--json").stdout)["step"] > 0
        self.run("genk8s", "sample", run, "--count", 1, "--out", f"{run}-samples")
        assert list((self.folder / f"{run}-samples").glob("[!.]*"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([program("hatchling"), "build", "--target", "wheel", "--directory", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def client(request, tmp_path_factory):
    """From git it is the last commit, not the working tree."""
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    return Environment(tmp_path_factory.mktemp(request.param), source)


def test_the_client_has_every_preset_and_no_torch(client):
    installed = {package["name"] for package in json.loads(client.run("pip", "list", "--format", "json").stdout)}
    assert "genk8s" in installed and "torch" not in installed
    families = json.loads(client.run("genk8s", "families", "--json").stdout)
    assert {each["name"]: each["presets"] for each in families} == {n: find_family(n).presets for n in family_names()}
    assert Path(client.run("genk8s", "chart").stdout.strip()).is_relative_to(client.folder)


@pytest.mark.parametrize("via", ["torchx", "helm"])
def test_the_client_renders_a_job(client, via):
    flags = ("--nodes", 4, "--gpus", 8, "--image", "a", "--out", "s3://b/r", "--via", via, "--dry-run")
    objects = yaml.safe_load_all(client.run("genk8s", "submit", "randar", *flags).stdout)
    assert "PyTorchJob" in [each["kind"] for each in objects if each]


def test_the_client_asks_for_the_extra_when_told_to_compute(client):
    for command in (["run", "randar", "--preset", "tiny"], ["check", "jump"], ["prepare", "vq", ".", "--out", "data"]):
        refusal = client.run("genk8s", *command, check=False)
        assert_refused(refusal, str(client.folder / "venv/bin"), "-m pip install 'genk8s[train]'")


@pytest.fixture(scope="module")
def trainer(wheel, tmp_path_factory):
    """The client, after the very command that it asks for. The wheel's file is not given again."""
    environment = Environment(tmp_path_factory.mktemp("trainer"), wheel)
    refusal = environment.run("genk8s", "run", "randar", check=False).stderr
    environment.run(*shlex.split(refusal.partition("Add it with: ")[2].splitlines()[0]), *PINNED)
    return environment


@pytest.mark.parametrize("family", [name for name in family_names() if name != "jump"])
def test_tiny_needs_only_the_train_extra(trainer, family):
    trainer.train_and_sample(family, "tiny")


def test_jump_asks_for_its_own_extra_and_then_trains(trainer):
    """All its tables are SciPy's."""
    assert_refused(trainer.run("genk8s", "run", "jump", "--preset", "tiny", check=False), "scipy", "'genk8s[jump]'")
    trainer.run("pip", "install", *PINNED, "genk8s[jump]")
    trainer.train_and_sample("jump", "tiny")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("family", os.environ.get("DEMO", "").split())
def test_the_demo_runs_with_its_familys_extra(trainer, family):
    trainer.run("pip", "install", *PINNED, f"genk8s[{family}]")
    trainer.train_and_sample(family, "demo", *os.environ.get("DEMO_SETTINGS", "").split())
