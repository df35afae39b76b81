"""The workflow, as far as it can be tried without GitHub."""

import os
import re
import subprocess
from pathlib import Path

from genk8s_trainers import __version__
from tests.support.programs import ROOT, program

WORKFLOW = ROOT / ".github/workflows/ci.yaml"


def run(*command):
    folders = [str(Path(program(name)).parent) for name in ("hatchling", "helm")]
    environment = os.environ | {"PATH": os.pathsep.join([*folders, os.environ["PATH"]])}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_actionlint_has_no_complaint():
    result = run(program("actionlint"), WORKFLOW)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_workflow_makes_only_targets_that_exist():
    listed = {line.split()[0] for line in run("make", "--silent", "help").stdout.splitlines()}
    made = set(re.findall(r"run: make ([\w-]+)", WORKFLOW.read_text()))
    assert made and made <= listed


def test_a_release_is_the_wheel_and_both_charts_of_the_tags_version(tmp_path):
    refused = run(ROOT / "scripts/build-release.sh", "v0.0.0", tmp_path)
    assert refused.returncode == 2 and f"Tag v{__version__}" in refused.stderr and not list(tmp_path.iterdir())
    built = run(ROOT / "scripts/build-release.sh", f"v{__version__}", tmp_path)
    assert built.returncode == 0, built.stderr
    assert {path.name for path in tmp_path.iterdir()} == {
        f"genk8s-{__version__}-py3-none-any.whl",
        f"genk8s-{__version__}.tgz",
        f"genk8s-job-{__version__}.tgz",
    }
