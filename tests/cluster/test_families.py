"""Each family's `tiny` preset in two real pods."""

import pytest

from genk8s_trainers import __version__
from genk8s_trainers.family import family_names, find_family
from genk8s_trainers.runs import Run
from tests.cluster.desk import SMALL

pytestmark = pytest.mark.cluster

# Every image holds every family's code, and this one has all that `tiny` needs. Building another takes minutes.
IMAGE = f"localhost/genk8s-randar:{__version__}"


@pytest.mark.parametrize("family", [name for name in family_names() if name != "randar"])
def test_tiny_trains_in_two_pods(bare_desk, family):
    options = ["--preset", "tiny", "--nodes", "2", "--kind", "job", "--image", IMAGE, *SMALL]
    bare_desk.genk8s("submit", family, "--name", "tiny", *options)
    bare_desk.wait("tiny", lambda status: status.state == "finished")

    run = bare_desk.json("inspect", "tiny")
    assert (run["family"], run["step"]) == (family, find_family(family).resolve("tiny").train.steps)
    assert [attempt["world_size"] for attempt in run["attempts"]] == [2]
    losses = [row["loss"] for row in Run(run["run"]).history() if "loss" in row]
    assert losses[-1] < losses[0]
