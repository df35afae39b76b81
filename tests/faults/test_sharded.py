"""Faults in a job whose model is sharded over the two processes of each node."""

import time

import pytest

from tests.faults.test_async_device import ON_ASYNC_DEVICE
from tests.support.job import causes

chaos = pytest.mark.chaos
SHARDED = ("train.exact=true", "train.steps=120", "train.shard=true")


@pytest.fixture
def job_of(new_job, tmp_path):
    def start(count, nodes, **options):
        job = new_job(tmp_path / "run", nodes=nodes, recipe=SHARDED, **options)
        for _ in range(count):
            job.add_node(procs=2)
        return job, job.wait_until_training(2 * count).leader

    return start


@pytest.mark.parametrize(
    ("stop", "cause"), [("kill", "node_lost"), pytest.param("terminate", "preempted", marks=chaos)]
)
def test_a_node_goes_and_another_joins(job_of, stop, cause):
    job, leader = job_of(2, "1:2")
    (survivor,) = set(job.nodes) - {leader}
    workers = survivor.workers()
    getattr(leader, stop)()
    leader.exit_code()
    job.wait_until_training(2)
    job.add_node(procs=2)
    job.wait_until_training(4)
    assert survivor.workers() == workers
    assert causes(job.finish())[-3:] == [cause, "resized", "finished"]


@chaos
def test_the_node_of_a_crashed_worker_gets_its_state_from_the_other(job_of):
    job, _ = job_of(2, "2")
    job.fire("segfault-1")
    job.wait_until_training(4)
    assert causes(job.finish()) == ["crash", "finished"]


@chaos
def test_a_node_whose_peer_is_lost_saves_for_those_that_come_later(job_of):
    job, leader = job_of(2, "2")
    leader.kill()
    job.wait_for_output("the last that was finished")
    for node in job.nodes:
        node.kill()
    job.add_node(procs=2), job.add_node(procs=2)
    assert job.finish()["attempts"][-1]["start_step"] > 0


@chaos
def test_one_node_saves_on_a_preemption_and_after_an_error(job_of):
    job, leader = job_of(1, "1")
    job.fire("raise-1")
    job.wait_until_training(2)
    leader.terminate()
    assert leader.exit_code() == 143
    job.add_node(procs=3)
    assert causes(job.finish()) == ["error", "preempted", "finished"]


@chaos
def test_one_node_that_loses_a_process_goes_back_to_its_checkpoint(job_of):
    job, _ = job_of(1, "1")
    job.fire("segfault-0")
    summary = job.finish(may_redo=True)
    assert (causes(summary), summary["attempts"][1]["start_step"]) == (["crash", "finished"], 0)


@chaos
def test_a_sum_that_reaches_only_one_process_of_a_node_updates_neither(job_of):
    job, leader = job_of(2, "1:2", family=ON_ASYNC_DEVICE)
    job.fire("late-2")
    time.sleep(1)
    leader.kill()
    job.wait_until_training(2)
    assert causes(job.finish())[-2:] == ["node_lost", "finished"]
