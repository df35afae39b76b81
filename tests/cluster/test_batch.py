"""A user's own family and images, from the bucket to a scored model, as one chain of jobs that nobody attends."""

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
from tests.support.programs import invoke, wait_for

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
    best = "eval.every_steps=60", "eval.count=0", "checkpoint.keep_best=loss"
    submit("paint", family, f"data.path={data}", *best, "--after", "pack")
    submit("draw", "sample", "paint", "sample.batch=2", "--count", 5, "--family", family, "--after", "paint")
    submit("score", "eval", "paint", "--step", "best", "--after", "paint")
    (waiter,) = wait_for(lambda: researcher.pods("score", "supervisor"), "the supervisor", pause=0.5)
    researcher.api.delete("pods", researcher.namespace, waiter["metadata"]["name"])

    # From here on the client only watches.
    finish("draw"), finish("score")
    assert (finish("pack").task, len(researcher.pods("pack"))) == ("prepare", 2)
    assert [len(researcher.pods(name)) for name in ("paint", "draw", "score")] == [1, 1, 1]
    prepared = PreparedData(data)
    assert (len(prepared.train) + len(prepared.held_out), prepared.info["classes"]) == (1100, ["blue", "red"])

    assert finish("paint").durable_step == 60
    history = Run(run).history()
    assert history[-1]["loss"] < 0.1 * history[0]["loss"]

    assert len(bucket.read_json("runs/paint/samples/draw/.genk8s-samples.json")["files"]) == 5
    assert len([key for key in bucket.sizes("runs/paint/samples/draw/") if "/part-" in key]) == 5
    (report,) = bucket.sizes("runs/paint/evaluations/")
    assert json.loads(bucket.read(report))["scores"]["loss"] == pytest.approx((8 / 255) ** 2, rel=0.3)
    assert "held-out loss" in researcher.genk8s("logs", "score").stdout
    invoke("delete", "paint", "--yes")
    assert bucket.sizes("runs/paint/") == {}
