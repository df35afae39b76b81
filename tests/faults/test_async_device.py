"""Recovery on a device that behaves as a GPU does under NCCL, and faults in the middle of a recovery."""

import os
import signal
import time

import pytest

from genk8s_trainers.runs import Run
from tests.support.job import RECIPE, causes
from tests.support.programs import wait_for
from tests.support.training import TOY, undisturbed_weights, weights_of

chaos = pytest.mark.chaos
ON_ASYNC_DEVICE = TOY.replace("toy_family.py", "async_device.py")


@pytest.fixture
def job_of(new_job, tmp_path):
    def start(count, *overrides, nodes="1:3"):
        # With no timed save, a step that is not kept in memory is trained again, which `finish` notices.
        job = new_job(tmp_path / "run", "checkpoint.every_seconds=0", *overrides, nodes=nodes, family=ON_ASYNC_DEVICE)
        job.add_nodes(count)
        job.wait_until_training(count)
        return job

    return start


def sums(job, event, rank):
    return job.switch(f"{event}-{rank}").stat().st_size


def stall_in_the_reduction(job, last):
    """The last rank never comes to the sum, and the others wait in it."""
    job.fire(f"hang-{last}")
    wait_for(lambda: all(sums(job, "begun", rank) > sums(job, "begun", last) for rank in range(last)), "the sum")


def has_right_weights(job):
    running = [node for node in job.nodes if node.is_running]
    job.switch("slow").unlink()
    assert {node.exit_code() for node in running} == {0}
    return weights_of(job.out) == undisturbed_weights(*RECIPE)


@pytest.mark.parametrize("fault", [None, "no-gate"])
def test_an_update_never_runs_on_what_an_abort_leaves(job_of, fault):
    job = job_of(2, nodes="1:2")
    if fault:
        job.switch(fault).touch()
    stall_in_the_reduction(job, 1)
    job.node_of_rank(1).kill()
    job.wait_until_training(1)
    assert has_right_weights(job) == (fault is None)


@chaos
@pytest.mark.parametrize("fault", [None, "abort-at-once"])
def test_nobody_aborts_before_a_slow_node_has_stopped_waiting(job_of, fault):
    job = job_of(3, nodes="2:3")
    if fault:
        job.switch(fault).touch()
    stall_in_the_reduction(job, 2)
    # Only its launcher is paused, so its worker hears of the loss late.
    quick, slow = job.node_of_rank(0), job.node_of_rank(1).popen.pid
    os.kill(slow, signal.SIGSTOP)
    job.node_of_rank(2).kill()
    wait_for(lambda: "ended: node lost" in quick.output, "the quick node to stop")
    time.sleep(1)
    os.kill(slow, signal.SIGCONT)
    job.wait_until_training(2)
    assert has_right_weights(job) == (fault is None)


def test_a_hung_device_is_named_and_not_those_that_wait_for_it(job_of):
    job = job_of(2, "recovery.hang_seconds=4", nodes="2")
    job.fire("hang-device-1")
    job.wait_until_training(2)
    summary = job.finish()
    assert causes(summary) == ["hang", "finished"]
    assert summary["error"]["rank"] == 1
    assert "in the compute phase" in summary["error"]["message"]


def test_an_abort_that_never_returns_ends_in_new_processes_and_the_last_checkpoint(job_of):
    job = job_of(2, "checkpoint.keep_steps=[2]", nodes="1:2")
    wait_for(lambda: job.summary()["step"], "a checkpoint")
    job.switch("stuck-abort").touch()
    job.node_of_rank(1).kill()
    job.wait_until_training(1)
    summary = job.finish(may_redo=True)
    assert causes(summary)[-3:] == ["node_lost", "error", "finished"]
    assert "could not abort" in summary["error"]["message"]
    assert summary["attempts"][-1]["start_step"] == 2


def leave_rank_0_a_step_behind(job):
    """Ranks 1 and 2 finish a step whose sum never reaches rank 0. Then rank 2 dies."""
    behind, ahead, victim = map(job.node_of_rank, range(3))
    job.fire("late-0")
    wait_for(lambda: sums(job, "summed", 1) > sums(job, "summed", 0), "the sum")
    time.sleep(1)
    victim.kill()
    return behind, ahead


@chaos
def test_a_rank_that_is_a_step_behind_gets_the_newer_state(job_of):
    job = job_of(3, nodes="2:3")
    _, ahead = leave_rank_0_a_step_behind(job)
    job.wait_until_training(2)
    assert "Gave the state" in ahead.output.rpartition("node lost")[2]
    job.finish()


@chaos
def test_a_rank_that_is_behind_keeps_its_own_step_if_the_source_dies_midway(job_of):
    job = job_of(3)
    job.switch("hold-transfer").touch()
    behind, ahead = leave_rank_0_a_step_behind(job)
    wait_for(job.switch("in-transfer").exists, "the transfer")
    workers = behind.workers()
    ahead.kill()
    job.wait_until_training(1)
    assert behind.workers() == workers
    job.finish()


@pytest.mark.parametrize("victim", ["source", pytest.param("newcomer", marks=chaos)])
def test_a_node_dies_while_a_newcomer_gets_the_state(job_of, victim):
    job = job_of(2)
    source = job.node_of_rank(0)
    job.switch("hold-transfer").touch()
    newcomer = job.add_node()
    wait_for(job.switch("in-transfer").exists, "the transfer")
    {"source": source, "newcomer": newcomer}[victim].kill()
    job.switch("hold-transfer").unlink()
    job.wait_until_training(2)
    assert causes(job.finish())[-3:] == ["resized", "node_lost", "finished"]


@chaos
@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_second_node_goes_while_the_group_is_being_made_anew(job_of, stop):
    job = job_of(3)
    first, last, second = map(job.node_of_rank, range(3))
    job.switch("hold-connect-1").touch()
    first.kill()
    wait_for(job.switch("in-connect-1").exists, "the new group")
    getattr(second, stop)()
    second.exit_code()
    assert job.wait_until_training(1).leader is last
    job.finish()
    assert not any(manifest.step < 300 for manifest in Run(job.out).checkpoints.good())
