"""Kill any pod, resize the job, get the same model."""

import itertools
import json
import re

import pytest

from genk8s_trainers.runs import Run
from tests.cluster.researcher import SECONDS
from tests.support.programs import assert_refused, genk8s, wait_for

# As a group, these long tests start first, and share one undisturbed run.
pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("disturbances")]


@pytest.fixture(scope="module")
def undisturbed(api, tmp_path_factory):
    """The weights of one process at the researcher, which draws no previews."""
    run = tmp_path_factory.mktemp("undisturbed") / "run"
    genk8s(
        "run", "randar", "--preset", "tiny", "--out", run, "train.steps=100", "train.exact=true", "metrics.port=null"
    )
    return json.loads(genk8s("inspect", run, "--json").stdout)["weights_sha256"]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("kind", "route"), [("pytorchjob", "torchx"), pytest.param("job", "helm", marks=pytest.mark.chaos)]
)
def test_a_job_that_is_disturbed_in_every_way_ends_with_the_same_weights(
    researcher, needs_kind, brake, undisturbed, kind, route
):
    needs_kind(kind)
    run, sizes = Run(f"{researcher.bucket}/runs/hardy"), []

    def trains_on(size):
        """Wait for a new attempt of this size, and its first step."""
        earlier = sizes[-1][0] if sizes else 0

        def has_stepped(_):
            latest = run.attempts()[-1:]
            return any(
                (attempt.number > earlier and attempt.claim.world_size == size and attempt.cause is None)
                and attempt.progress.step != attempt.progress.start_step
                for attempt in latest
            )

        researcher.wait("hardy", has_stepped)
        sizes.append((run.attempt_numbers()[-1], size))

    def delete(pod):
        researcher.api.delete("pods", researcher.namespace, pod["metadata"]["name"])

    researcher.submit("hardy", "--nodes", "2:3", "--kind", kind, "--via", route, "train.exact=true", *brake.options)
    researcher.genk8s("scale", "hardy", "2")
    with (
        researcher.start("logs", "hardy", "--follow", "--rank", "0") as logs,
        researcher.start("status", "hardy", "-w") as watch,
    ):
        trains_on(2)
        assert_refused(researcher.genk8s("scale", "hardy", "4", check=False), "2 to 3 nodes")

        (first,) = (pod for pod in researcher.pods("hardy") if re.match("hardy-(worker-)?0", pod["metadata"]["name"]))
        delete(first)
        trains_on(2)
        assert first["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in researcher.pods("hardy")]

        # The newcomer can join only through a new rendezvous, at a new address.
        delete(*researcher.pods("hardy", "rendezvous"))
        assert "from 2 to 3 nodes" in researcher.genk8s("scale", "hardy", "3").stdout
        trains_on(3)
        researcher.genk8s("scale", "hardy", "2")
        trains_on(2)

        said = researcher.genk8s("suspend", "hardy").stdout
        wait_for(
            lambda: not researcher.pods("hardy") and not researcher.pods("hardy", "rendezvous"), "no pods", SECONDS, 0.5
        )
        suspended = researcher.json("status", "hardy")
        assert (suspended["state"], suspended["step"]) == ("suspended", suspended["durable_step"])
        assert f"Step {suspended['step']} is saved." in said
        assert f"step {suspended['step']}/100" in researcher.genk8s("logs", "hardy").stdout

        brake.set()
        researcher.genk8s("resume", "hardy")
        researcher.wait("hardy", lambda status: status.state == "finished")
        assert (watch.wait(SECONDS), logs.wait(SECONDS)) == (0, 0)

    summary = researcher.json("inspect", "hardy")
    assert (summary["step"], summary["weights_sha256"]) == (100, undisturbed)
    attempts = [attempt for attempt in summary["attempts"] if attempt["start_step"] is not None]
    assert {attempt["cause"] for attempt in summary["attempts"]} == {"preempted", "resized", "finished"}
    assert all(before["end_step"] == after["start_step"] for before, after in itertools.pairwise(attempts))
    assert attempts[-1]["start_step"] == suspended["step"]
    assert (suspended["network"]["transport"], suspended["bad_nodes"]) == ("Gloo over TCP", [])
    assert [node["passed"] for node in summary["nodes"]][:3] == [True] * 3

    followed = [int(step) for step in re.findall(r"^\[rank 0\] \S+ step (\d+)/100", logs.output(), re.MULTILINE)]
    assert sorted(followed) == list(range(1, 101))
    assert "[rank 1]" not in logs.output()
    for words in ("running  nodes 3/3", "suspended", "loss ", "time left ", f"restarts {len(summary['attempts']) - 1}"):
        assert words in watch.output()

    # Nothing is left running, and cancel takes the rest.
    wait_for(
        lambda: researcher.pods("hardy", "rendezvous")[0]["status"]["phase"] == "Succeeded", "its end", SECONDS, 0.5
    )
    researcher.genk8s("cancel", "hardy")
    assert researcher.leftovers("hardy") == []
