"""The main job in real pods."""

import urllib.request

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from genk8s_trainers.launcher.link import HEARTBEAT_SECONDS
from genk8s_trainers.runs import Run
from tests.support.programs import assert_refused, wait_for

pytestmark = pytest.mark.cluster


def scrape(pod):
    (port,) = (port for port in pod["spec"]["containers"][0]["ports"] if port["name"] == "metrics")
    with urllib.request.urlopen(f"http://{pod['status']['podIP']}:{port['containerPort']}/metrics", timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize("kind", [pytest.param("pytorchjob", marks=pytest.mark.chaos), "job"])
def test_the_demo_trains_in_two_pods_and_cancel_saves_it(researcher, needs_kind, kind):
    needs_kind(kind)
    researcher.submit(
        "digits", "--nodes", "2", "--kind", kind, "checkpoint.every_steps=20", "log.every_steps=10", preset="demo"
    )
    status = researcher.wait("digits", lambda status: status.state == "running" and (status.durable_step or 0) >= 60)
    assert status.seconds_left > 0

    pods = researcher.pods("digits")
    assert len(pods) == 2
    for pod in pods:
        assert scrape(pod)["genk8s_world_size"] == 2
        # The page is as old as the worker's last beat, so the bucket may be ahead of it.
        wait_for(lambda pod=pod: scrape(pod)["genk8s_step"] >= 60, "step 60 in the metrics", 6 * HEARTBEAT_SECONDS)
        assert pod["status"]["containerStatuses"][0]["image"].startswith("localhost/genk8s-randar:")

    if kind == "job":
        profile = researcher.json("profile", "digits", "--rank", "1")
        assert (profile["rank"], profile["world_size"], profile["steps"]) == (1, 2, 3)
        assert (researcher.folder / profile["file"]).stat().st_size > 1000

    cancelled = researcher.genk8s("cancel", "digits").stdout
    assert researcher.leftovers("digits") == []
    run = researcher.json("inspect", "digits")
    (attempt,) = run["attempts"]
    assert (attempt["world_size"], attempt["cause"], attempt["end_step"]) == (2, "preempted", run["step"])
    assert f"Step {run['step']} is saved." in cancelled
    assert run["run"] == f"{researcher.bucket}/runs/digits"
    losses = [row["loss"] for row in Run(run["run"]).history()]
    assert max(losses[5:]) < 0.7 * losses[0]

    stored = researcher.genk8s("logs", "digits", "--rank", "1").stdout.splitlines()
    assert all(line.startswith("[rank 1] ") for line in stored)
    assert any("Rank 1 of 2 trains" in line and "16 samples of each 32" in line for line in stored)

    drawn = researcher.json("sample", run["run"], "--count", "4", "--out", "drawn")
    images = [Image.open(researcher.folder / "drawn" / name) for name in drawn["files"] if "grid" not in name]
    assert [image.size for image in images] == [(28, 28)] * 4
    assert any(image.convert("L").getextrema()[1] > 200 for image in images)


def test_a_trainjob_is_suspended_resumed_and_cancelled(researcher, needs_kind, brake):
    needs_kind("trainjob")
    researcher.submit("modern", "--nodes", "1:2", "--kind", "trainjob", *brake.options)
    researcher.wait("modern", lambda status: status.running_nodes == 2 and status.step)
    assert researcher.genk8s("list").stdout.splitlines()[1].split()[:3] == ["modern", "trainjob", "randar"]
    assert_refused(researcher.genk8s("scale", "modern", "1", check=False), "cannot resize a TrainJob")

    researcher.genk8s("suspend", "modern")
    suspended = researcher.json("status", "modern")
    assert suspended["state"] == "suspended"
    assert suspended["step"] == suspended["durable_step"] > 0
    (listed,) = researcher.json("runs")
    assert (listed["run"], listed["step"]) == (suspended["run"], suspended["step"])
    assert_refused(researcher.genk8s("delete", listed["run"], "--yes", check=False), "genk8s cancel modern")

    researcher.genk8s("resume", "modern")
    researcher.wait("modern", lambda status: status.state == "running" and status.step > suspended["step"])
    assert f"from step {suspended['step']} to 100" in researcher.genk8s("logs", "modern", "--rank", "0").stdout
    researcher.genk8s("cancel", "modern")
    assert researcher.leftovers("modern") == []
    run = researcher.json("inspect", "modern")
    assert run["step"] == run["attempts"][-1]["end_step"] > suspended["step"]


def test_status_reads_the_pods_where_the_desk_cannot_read_the_bucket(researcher, brake):
    researcher.submit("blind", "--nodes", "1", "--kind", "job", "checkpoint.every_steps=2", *brake.options)
    before = researcher.wait("blind", lambda status: (status.durable_step or 0) >= 4)

    seen = researcher.json("status", "blind", AWS_SECRET_ACCESS_KEY="not-the-secret-key")
    assert "refused the credentials" in seen["store_error"]
    assert (seen["state"], seen["total_steps"], seen["restarts"]) == ("running", 100, 0)
    assert seen["step"] >= seen["durable_step"] >= before.durable_step - 2
    assert seen["seconds_left"] > 0
    row = wait_for(
        lambda: [row for row in Run(seen["run"]).history() if row["step"] == seen["step"]], "history", pause=1
    )
    assert seen["loss"] == pytest.approx(row[0]["loss"], rel=1e-3)


def test_submit_follows_a_job_to_its_end(researcher):
    followed = researcher.submit("brief", "--nodes", "1", "--kind", "job", "--follow")
    assert "[rank 0]" in followed.stdout
    assert "Finished at step 40." in followed.stdout
    assert "brief has finished" in followed.stderr
    assert "step 40/40" in researcher.genk8s("logs", "brief", "--follow").stdout
    assert_refused(researcher.genk8s("suspend", "brief", check=False), "has finished")
    researcher.genk8s("cancel", "brief")
    assert researcher.leftovers("brief") == []
