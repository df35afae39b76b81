"""A user's own family and images, from the bucket to a scored model, with nothing computed at the researcher."""

import json
import shutil

import pytest

from genk8s.cluster.client import Resource
from genk8s_trainers import __version__
from genk8s_trainers.data import PreparedData
from genk8s_trainers.runs import Run
from genk8s_trainers.store import open_store
from tests.cluster.researcher import SMALL
from tests.support import painter
from tests.support.programs import invoke

pytestmark = pytest.mark.cluster


@pytest.fixture
def no_crds(monkeypatch):
    """Commands in this process ask for a version of each CRD that no cluster has, as if none were installed."""
    served = Resource.root.fget

    def root(resource):
        return (
            f"/apis/{resource.group}/v0" if resource.group.endswith(("kubeflow.org", "x-k8s.io")) else served(resource)
        )

    monkeypatch.setattr(Resource, "root", property(root))


def test_prepare_train_sample_and_score_a_family_given_by_code(bare_researcher, no_crds, monkeypatch):
    researcher, bucket = bare_researcher, open_store(bare_researcher.bucket)
    source = painter.write_images(researcher.folder / "pictures", 1100)
    bucket.write("raw/images.zip", (researcher.folder / shutil.make_archive(source, "zip", source)).read_bytes())
    shutil.rmtree(source)
    (researcher.folder / "mine").mkdir()
    shutil.copy(painter.__file__, researcher.folder / "mine/model.py")
    monkeypatch.chdir(researcher.folder)
    family, data, run = "mine/model.py:Painter", f"{researcher.bucket}/data/mine", f"{researcher.bucket}/runs/paint"

    def submit(name, *arguments):
        image = f"localhost/genk8s-randar:{__version__}"
        invoke("submit", *arguments, "--name", name, "--code", "mine", "--image", image, "--kind", "job", *SMALL)

    def finish(name):
        return researcher.wait(name, lambda status: status.state == "finished")

    submit("pack", "prepare", family, f"{researcher.bucket}/raw", "--out", data, "--nodes", 2)
    assert (finish("pack").task, len(researcher.pods("pack"))) == ("prepare", 2)
    prepared = PreparedData(data)
    assert (len(prepared.train) + len(prepared.held_out), prepared.info["classes"]) == (1100, ["blue", "red"])

    submit("paint", family, f"data.path={data}")
    assert finish("paint").durable_step == 60
    history = Run(run).history()
    assert history[-1]["loss"] < 0.1 * history[0]["loss"]

    submit("draw", "sample", "paint", "sample.batch=2", "--count", 5, "--family", family)
    submit("score", "eval", "paint", "eval.count=0", "--family", family)
    finish("draw"), finish("score")
    assert len(bucket.read_json("runs/paint/samples/draw/.genk8s-samples.json")["files"]) == 5
    assert len([key for key in bucket.sizes("runs/paint/samples/draw/") if "/part-" in key]) == 5
    (report,) = bucket.sizes("runs/paint/evaluations/")
    assert json.loads(bucket.read(report))["scores"]["loss"] == pytest.approx((8 / 255) ** 2, rel=0.3)
    assert "held-out loss" in researcher.genk8s("logs", "score").stdout
