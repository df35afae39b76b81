"""Each family's `tiny` preset in two real pods."""

import os

import pytest

from genk8s_trainers import __version__
from genk8s_trainers.family import family_names, find_family
from genk8s_trainers.runs import Run
from tests.cluster.researcher import SMALL

pytestmark = pytest.mark.cluster

# `make test-images` builds them all. Any image has all that a `tiny` preset needs.
BUILT = [name for name in os.environ.get("GENK8S_TEST_IMAGES", "randar").split() if name != "s3"]


@pytest.mark.parametrize("family", [name for name in family_names() if [name] != BUILT])
def test_tiny_trains_in_two_pods(bare_researcher, family):
    image = f"localhost/genk8s-{family if family in BUILT else BUILT[0]}:{__version__}"
    options = ["--preset", "tiny", "--nodes", "2", "--kind", "job", "--image", image, *SMALL]
    bare_researcher.genk8s("submit", family, "--name", "tiny", *options)
    bare_researcher.wait("tiny", lambda status: status.state == "finished")

    run = bare_researcher.json("inspect", "tiny")
    assert (run["family"], run["step"]) == (family, find_family(family).resolve("tiny").train.steps)
    assert [attempt["world_size"] for attempt in run["attempts"]] == [2]
    losses = [row["loss"] for row in Run(run["run"]).history() if "loss" in row]
    assert losses[-1] < losses[0]


def test_a_sharded_job_trains_in_two_pods_of_two_processes(bare_researcher):
    options = ["--preset", "tiny", "--nodes", "2", "--procs", "2", "--kind", "job", *SMALL, "train.shard=true"]
    bare_researcher.genk8s("submit", "randar", "--name", "sharded", *options)
    bare_researcher.wait("sharded", lambda status: status.state == "finished")

    run = bare_researcher.json("inspect", "sharded")
    assert ([attempt["world_size"] for attempt in run["attempts"]], run["settings"]["train.shard"]) == ([4], True)
    losses = [row["loss"] for row in Run(run["run"]).history() if "loss" in row]
    assert losses[-1] < losses[0]
