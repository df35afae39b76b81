"""Nodes that die, freeze, leave and join. `Job.finish` checks the weights, and that no step was trained twice."""

import signal

import pytest

from genk8s_trainers.launcher.agent import AgentOptions
from genk8s_trainers.launcher.startup_failures import start_with_retries
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.run import Outcome
from tests.support.job import causes
from tests.support.programs import wait_for

chaos = pytest.mark.chaos
EACH_OF_THREE = [0, pytest.param(1, marks=chaos), pytest.param(2, marks=chaos)]


@pytest.mark.parametrize("rank", EACH_OF_THREE)
def test_survivors_of_a_killed_node_go_on_in_their_processes_and_from_memory(new_job, out, proxy, rank):
    job = new_job(out, nodes="2:3")
    job.add_nodes(3)
    job.wait_until_training(3)
    victim = job.node_of_rank(rank)
    survivors = [node for node in job.nodes if node is not victim]
    workers = [node.workers() for node in survivors]
    victim.kill()
    job.wait_until_training(2)
    assert [node.workers() for node in survivors] == workers
    assert not any(".safetensors" in path for method, path in proxy.seen if method == "GET")
    summary = job.finish()
    assert summary["attempts"][-2]["end_step"] == summary["attempts"][-1]["start_step"]
    assert victim.exit_code() == -signal.SIGKILL
    assert causes(summary)[-2:] == ["node_lost", "finished"]
    assert summary["error"] is None
    assert summary["goodput"]["seconds"]["recovery"] > 0


@pytest.mark.parametrize("rank", EACH_OF_THREE)
def test_a_preempted_node_loses_no_step(new_job, out, rank):
    job = new_job(out, "recovery.max_failures=1", nodes="2:3")
    job.add_nodes(3)
    job.wait_until_training(3)
    victim = job.node_of_rank(rank)
    victim.terminate()
    assert victim.exit_code() == 143
    job.wait_until_training(2)
    summary = job.finish()
    before, after = summary["attempts"][-2:]
    assert (before["cause"], before["end_step"]) == ("preempted", after["start_step"])


def test_sizes_4_2_3(new_job, out):
    job = new_job(out, "recovery.max_failures=1", nodes="1:2")
    first, second = job.add_node(procs=2), job.add_node(procs=2)
    job.wait_until_training(4)
    first.terminate()
    job.wait_until_training(2)
    job.add_node(procs=1)
    job.wait_until_training(3)
    assert second.is_running
    summary = job.finish()
    assert [attempt["world_size"] for attempt in summary["attempts"]][-3:] == [4, 2, 3]
    assert causes(summary)[-3:] == ["preempted", "resized", "finished"]


def test_a_frozen_node_is_left_behind_and_joins_again_when_it_thaws(new_job, out):
    job = new_job(out, "recovery.hang_seconds=6", nodes="1:2")
    job.add_nodes(2)
    frozen = job.wait_until_training(2).leader
    frozen.signal_all(signal.SIGSTOP)
    job.wait_until_training(1)
    frozen.signal_all(signal.SIGCONT)
    job.wait_until_training(2)
    assert causes(job.finish())[-3:] == ["node_lost", "resized", "finished"]


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_training_goes_on_without_the_rendezvous_and_a_new_one_takes_over(new_job, out, stop):
    job = new_job(out, nodes="1:2")
    job.add_nodes(2)
    leader = job.wait_until_training(2).leader
    attempts = len(job.logged())
    getattr(job.rendezvous, stop)()
    job.rendezvous.exit_code()
    job.wait_for_steps(3)
    rendezvous = job.start_rendezvous()
    wait_for(lambda: "2 nodes in all" in rendezvous.output, "the nodes to connect again")
    job.wait_for_steps(3)
    assert len(job.logged()) == attempts
    leader.terminate()
    job.wait_until_training(1)
    assert leader.exit_code() == 143
    assert causes(job.finish())[-2:] == ["preempted", "finished"]


@chaos
def test_a_node_dies_while_the_rendezvous_is_down(new_job, out):
    job = new_job(out, nodes="1:2")
    job.add_nodes(2)
    leader = job.wait_until_training(2).leader
    job.rendezvous.kill()
    leader.kill()
    job.wait_for_output("the last that was finished")
    job.start_rendezvous()
    job.wait_until_training(1)
    assert causes(job.finish())[-2:] == ["node_lost", "finished"]


@chaos
def test_a_spare_takes_the_place_of_a_lost_node_and_a_late_one_sees_the_end(new_job, out):
    job = new_job(out, nodes="2")
    job.add_nodes(2)
    leader = job.wait_until_training(2).leader
    job.add_node()
    job.wait_for_output("3 nodes in all")
    job.wait_for_steps(2)
    assert len(job.logged()) == 1
    leader.kill()
    job.wait_until_training(2)
    assert causes(job.finish()) == ["node_lost", "finished"]
    assert job.add_node().exit_code() == 0
    assert job.start_rendezvous().exit_code() == 0
    assert len(job.summary()["attempts"]) == 2


@chaos
def test_when_every_node_dies_the_run_goes_back_to_its_last_checkpoint(new_job, out):
    job = new_job(out, "checkpoint.keep_steps=[3]")
    node = job.add_node(procs=2)
    job.wait_until_training(2)
    wait_for(lambda: job.summary()["attempts"][0]["end_step"] > 5, "progress to be recorded")
    node.kill()
    job.add_node()
    job.wait_until_training(1)
    summary = job.finish(may_redo=True)
    assert causes(summary) == ["lost", "finished"]
    assert summary["attempts"][1]["start_step"] == 3
    assert summary["goodput"]["seconds"]["redone"] > 0


def test_odd_newcomers_neither_end_nor_change_a_running_job(new_job, out):
    job = new_job(out, nodes="1:2")
    job.add_node()
    job.wait_until_training(1)
    assert job.add_node("data.path=/nowhere").exit_code() == 128
    misconfigured = job.add_node("optim.lr=0.5")
    job.wait_until_training(2)
    assert "other settings" in misconfigured.output
    assert causes(job.finish()) == ["resized", "finished"]


def test_a_mistake_before_the_first_attempt_ends_the_job_at_once(new_job, out):
    job = new_job(out, nodes="2")
    assert job.add_node("data.path=/nowhere").exit_code() == 2
    assert job.rendezvous.exit_code() == 0
    assert job.add_node().exit_code() == 2


def test_a_node_that_never_starts_gives_up(tmp_path):
    def start():
        raise MemoryError("at import")

    arguments = (start, AgentOptions(job="job"), str(tmp_path))
    for _ in range(9):
        with pytest.raises(MemoryError):
            start_with_retries(*arguments)
    assert start_with_retries(*arguments) == Outcome(False, "A node keeps failing to start: at import")
    assert not Run(str(tmp_path)).outcome("job").succeeded


def test_the_others_train_on_while_a_newcomer_builds(new_job, out):
    job = new_job(out, nodes="1:2")
    first = job.add_node()
    job.wait_until_training(1)
    workers = first.workers()
    job.switch("hold-startup").touch()
    job.add_node()
    wait_for(job.switch("in-startup").exists, "the newcomer's start")
    job.wait_for_steps(10)
    assert len(job.logged()) == 1
    job.switch("hold-startup").unlink()
    job.wait_until_training(2)
    assert first.workers() == workers
    assert causes(job.finish()) == ["resized", "finished"]


@chaos
def test_a_run_that_went_on_in_place_starts_over_if_all_nodes_die_before_its_first_save(new_job, out):
    job = new_job(out, nodes="1:2")
    job.add_nodes(2)
    job.wait_until_training(2).leader.kill()
    leader = job.wait_until_training(1).leader
    wait_for(lambda: job.summary()["attempts"][-1]["start_step"], "the record of the attempt in place")
    leader.kill()
    job.add_node()
    assert job.finish(may_redo=True)["attempts"][-1]["start_step"] == 0


@chaos
def test_faults_do_not_end_a_job_that_keeps_its_steps_between_them(new_job, out):
    job = new_job(out, "recovery.max_failures=1")
    job.add_node(procs=2)
    for rank in (0, 1, 0):
        job.wait_until_training(2)
        job.fire(f"segfault-{rank}")
    assert causes(job.finish()) == ["crash"] * 3 + ["finished"]
