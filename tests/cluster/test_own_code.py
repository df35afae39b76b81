"""A user's own script and family in real pods, with packages that the image lacks."""

import shutil
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from genk8s.submission.image_contents import image_packages
from genk8s_trainers import __version__
from genk8s_trainers.runs import Run
from tests.cluster.researcher import NODE_IP, SECONDS, SMALL
from tests.support.package_index import PackageIndex
from tests.support.programs import ROOT, wait_for
from tests.support.training import copy_toy

pytestmark = pytest.mark.cluster

OWN = ["--code", "code", "--requirements", "requirements.txt", "--image", f"localhost/genk8s-randar:{__version__}"]


@pytest.fixture
def index(api, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.setenv("GENK8S_IMAGE_PYTHON", "3.11")
    with PackageIndex(NODE_IP) as server:
        server.configure(monkeypatch)
        options = f"--index-url {server.url}\n--trusted-host {NODE_IP}\n"
        server.require = lambda name: (tmp_path / "requirements.txt").write_text(options + name)
        yield server


def publish_installed(index, name):
    """Serve this machine's copy of a package, and of all that it needs beside the image's."""
    if (name := canonicalize_name(name)) in image_packages("base"):
        return
    installed = metadata.distribution(name)
    needs = [
        each.name for each in map(Requirement, installed.requires or ()) if not each.marker or each.marker.evaluate()
    ]
    own = (file for file in installed.files if not any(word in str(file) for word in ("..", ".dist-info", ".pyc")))
    index.add(name, installed.version, requires=needs, files={str(file): file.read_binary() for file in own})
    for needed in needs:
        if not any(file.startswith(f"{canonicalize_name(needed).replace('-', '_')}-") for file in index.files):
            publish_installed(index, needed)


def test_the_accelerate_script_finishes_after_losing_a_pod(bare_researcher, index, tmp_path):
    researcher, run = bare_researcher, Run(f"{bare_researcher.bucket}/runs/ring")
    shutil.copy(ROOT / "examples/accelerate_script.py", tmp_path / "code")
    publish_installed(index, "accelerate")
    index.require("accelerate")
    job = ["--name", "ring", "--nodes", "2", "--kind", "job", *SMALL, *OWN, "output.settle_seconds=0.3"]
    args = ["--output-dir", "$GENK8S_OUTPUT", "--epochs", "200", "--save-every", "10"]
    researcher.genk8s("submit", "code/accelerate_script.py", *job, "--", *args)
    status = researcher.wait("ring", lambda status: status.output)
    assert (status.state, status.step) == ("running", None)
    lost = researcher.pods("ring")[0]["metadata"]["name"]
    researcher.api.delete("pods", researcher.namespace, lost, gracePeriodSeconds=1)
    wait_for(lambda: len(run.attempts()) > 1, "a second attempt", SECONDS, pause=1)
    assert researcher.wait("ring", lambda status: status.has_ended).state == "finished"
    assert "Resumed after epoch" in researcher.genk8s("logs", "ring", "--stored").stdout
    files = researcher.json("output", "ring")
    assert {"final/model.safetensors", "epoch_000200/random_states_1.pkl"} < files.keys()
    assert {path.partition("/")[0] for path in files} == {"final", "epoch_000190", "epoch_000200"}


FAMILY = """
from toy import Toy

class Packaged(Toy):
    def build_model(self):
        import tiny_package

        print("tiny_package is at", tiny_package.VERSION)
        return super().build_model()
"""


def test_a_family_with_requirements_finishes_by_the_helm_route(bare_researcher, index, tmp_path):
    researcher = bare_researcher
    copy_toy(tmp_path / "code")
    (tmp_path / "code/family.py").write_text(FAMILY)
    index.add("tiny-package", "1.5")
    index.require("tiny-package")
    job = ["--name", "packaged", "--kind", "job", "--via", "helm", *SMALL, *OWN, "train.steps=3"]
    researcher.genk8s("submit", "code/family.py:Packaged", *job)
    status = researcher.wait("packaged", lambda status: status.has_ended)
    assert (status.state, status.durable_step) == ("finished", 3)
    assert "tiny_package is at 1.5" in researcher.genk8s("logs", "packaged").stdout
