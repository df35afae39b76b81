"""A node that is told to leave and killed before it can finish anything, as a spot node with 15 s of notice may be."""

import threading

import pytest

from tests.support.job import causes
from tests.support.programs import wait_for


@pytest.mark.parametrize("moment", ["preview", pytest.param("step", marks=pytest.mark.chaos)])
def test_the_node_that_stays_stores_the_last_step_of_a_job_below_its_least_size(new_job, out, proxy, moment):
    uploading, is_killed = threading.Event(), threading.Event()

    def slow(exchange):
        if exchange.writes_checkpoint and ".safetensors" in exchange.path:
            uploading.set()
            is_killed.wait(120)

    job = new_job(out, "preview.every_steps=4", "checkpoint.every_seconds=3600", nodes="2")
    if moment == "preview":
        job.switch("hold-preview").touch()
    job.add_nodes(2)
    job.wait_until_training(2)
    if moment == "preview":
        wait_for(job.switch("in-preview").exists, "the preview")
    # Rank 0 is the slowest to let go of a preview, so the other would be the first to offer a save.
    victim, proxy.rule = job.node_of_rank(1), slow
    victim.terminate()
    assert uploading.wait(120)
    victim.kill()
    is_killed.set()
    wait_for(lambda: job.summary()["step"] == job.step, "the last step to be stored", 60, pause=0.5)
    job.switch("hold-preview").unlink(missing_ok=True)
    job.node_of_rank(0).kill()
    job.add_node("preview.every_steps=0"), job.add_node("preview.every_steps=0")
    assert causes(job.finish())[-1] == "finished"
