"""Nodes that flip bits, miscalculate, fail or are slow. Each launcher is told the name of a machine of its own."""

import pytest

from genk8s.operate.supervisor import refused_nodes
from genk8s_trainers.hardware.records import HardwareRecords
from genk8s_trainers.runs import Run
from tests.support.job import causes
from tests.support.programs import invoke, wait_for
from tests.support.training import TOY

chaos = pytest.mark.chaos
ON_BAD_HARDWARE = TOY.replace("toy_family.py", "bad_hardware.py")
RECIPE = ("train.exact=true", "train.steps=200", "train.global_batch=12", "train.micro_batch=2")
IMPATIENT = "recovery.slow_seconds=1"
"""A busy machine can hold a node back for that long once the toy runs at full speed, so these tests cap evictions."""


@pytest.fixture
def job_of(new_job, tmp_path):
    def start(machines, *overrides, nodes, procs=1, size=None, recipe=RECIPE):
        # With no timed save, a step that is not kept in memory is trained again, which `finish` notices.
        settings = ("checkpoint.every_seconds=0", *overrides)
        job = new_job(tmp_path / "run", *settings, nodes=nodes, family=ON_BAD_HARDWARE, recipe=recipe)
        job.on = {machine: job.add_node(procs=procs, machine=machine) for machine in machines}
        job.wait_until_training(size or procs * len(machines))
        return job

    return start


def machine_of_rank(job, rank):
    return next(machine for machine, node in job.on.items() if node is job.node_of_rank(rank))


def reasons(summary, kind):
    return {node["name"]: node[kind] for node in summary["nodes"] if node[kind]}


def test_a_flipped_bit_between_saves_and_a_slow_node_are_put_aside(job_of):
    job = job_of("abcd", "recovery.spare_nodes=1", IMPATIENT, "recovery.max_evictions=2", nodes="1:4", size=3)
    flipping, slow = machine_of_rank(job, 0), machine_of_rank(job, 1)
    job.fire(f"flip-weights-{flipping}")
    job.wait_until_training(3)
    job.switch(f"slow-{slow}").touch()
    job.wait_until_training(2)
    summary = job.finish()
    assert [cause for cause in causes(summary) if cause != "resized"] == ["corrupt", "evicted", "finished"]
    evicted = reasons(summary, "evicted")
    assert evicted.keys() == {flipping, slow}
    assert "has corrupted the state of rank 0, in layers.0.weight" in evicted[flipping]
    assert "times as long to compute as the others" in evicted[slow]
    assert [(node["devices"], node["passed"]) for node in summary["nodes"]] == [(["CPU"], True)] * 4
    assert (summary["network"]["transport"], summary["network"]["bytes_per_second"] > 0) == ("Gloo over TCP", True)
    shown = invoke("inspect", job.out).stdout
    assert all(f"put aside:   {reason}" in shown for reason in evicted.values())
    assert "network:     Gloo over TCP" in shown


@chaos
def test_a_node_stays_refused_by_a_new_rendezvous_and_in_a_new_pod(job_of):
    job = job_of("abc", nodes="2:3")
    job.fire("flip-weights-b")
    job.wait_until_training(2)
    evicted = wait_for(lambda: reasons(job.summary(), "evicted"), "the record")
    assert refused_nodes(job.id, "127.0.0.1", job.port) == evicted.keys()
    for process in (job.on["b"], job.rendezvous):
        process.kill()
    job.start_rendezvous()
    again = job.add_node(machine="b")
    wait_for(lambda: "This node is refused" in again.output, "the refusal")
    job.add_node(machine="d")
    job.wait_until_training(3)
    job.finish()
    assert "trains on" not in again.output


@chaos
@pytest.mark.parametrize("place", ["weights", "moment", "average"])
def test_a_rank_that_the_job_needs_is_mended_and_stays(job_of, place):
    job = job_of("abc", "checkpoint.every_steps=10", nodes="3")
    machine = machine_of_rank(job, 0)
    job.fire(f"flip-{place}-{machine}")
    job.wait_until_training(3)
    summary = job.finish()
    assert causes(summary) == ["corrupt", "finished"]
    assert (list(reasons(summary, "suspected")), reasons(summary, "evicted")) == ([machine], {})


@chaos
def test_two_ranks_have_no_majority_and_go_back_to_the_checkpoint(job_of):
    job = job_of("ab", "checkpoint.keep_steps=[2]", nodes="1:2")
    wait_for(lambda: job.summary()["step"], "a checkpoint")
    job.fire("flip-weights-a")
    job.wait_until_training(2)
    summary = job.finish(may_redo=True)
    assert (causes(summary)[-2:], summary["attempts"][-1]["start_step"]) == (["corrupt", "finished"], 2)
    assert reasons(summary, "suspected") == reasons(summary, "evicted") == {}


@chaos
def test_a_corrupt_average_is_not_handed_to_a_new_process(job_of):
    job = job_of("abcd", nodes="4")
    machine = machine_of_rank(job, 0)
    job.fire(f"flip-average-{machine}")
    job.fire("segfault-3")
    job.wait_until_training(4)
    summary = job.finish()
    assert causes(summary) == ["crash", "corrupt", "finished"]
    assert "ema/layers.0.weight" in reasons(summary, "suspected")[machine]


@chaos
@pytest.mark.parametrize("place", ["weights", "average"])
def test_a_flipped_bit_in_a_shard_puts_its_node_aside(job_of, place):
    recipe = (*RECIPE, "train.shard=true")
    job = job_of("abc", "checkpoint.every_steps=10", nodes="2:3", procs=2, recipe=recipe)
    job.switch(f"flip-{place}-b").write_text("1")
    job.wait_until_training(4)
    summary = job.finish()
    assert causes(summary)[-2:] == ["corrupt", "finished"]
    assert list(reasons(summary, "evicted")) == ["b"]


@chaos
def test_a_node_is_put_aside_at_its_second_device_error(job_of):
    job = job_of("ab", nodes="1:2")
    job.fire("device-error-b")
    job.wait_until_training(2)
    assert not reasons(job.summary(), "evicted")
    job.fire("device-error-b")
    job.wait_until_training(1)
    assert "2 device errors" in reasons(job.finish(), "evicted")["b"]


@chaos
def test_a_slow_node_comes_back_when_the_job_would_stop_without_it(job_of):
    job = job_of("abc", IMPATIENT, "recovery.max_evictions=1", nodes="2:3")
    job.switch("slow-c").touch()
    job.wait_until_training(2)
    job.on["a"].kill()
    job.wait_until_training(2)
    assert causes(job.finish())[-3:] == ["evicted", "node_lost", "finished"]


@chaos
def test_a_node_that_has_failed_its_check_is_refused_even_if_it_passes_later(job_of):
    job = job_of("a", nodes="1:2")
    job.switch("miscalculate-b").touch()
    assert job.add_node(machine="b").exit_code() == 128
    _, failed = HardwareRecords(Run(job.out).store, job.id).describe()
    assert not failed["passed"]
    assert "its CPU multiplies matrices wrongly" in failed["cause"]
    job.switch("miscalculate-b").unlink()
    job.add_node(machine="b")
    job.wait_for_output("This node is refused")
    summary = job.finish()
    assert (causes(summary), list(reasons(summary, "evicted"))) == (["finished"], ["b"])
