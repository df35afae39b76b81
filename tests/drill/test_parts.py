"""The drill's judgements of records that no machine here produces."""

import json
from concurrent.futures import Future

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from genk8s.drill import hardware
from genk8s.drill.plan import Plan
from genk8s.drill.recovery import measure
from genk8s.drill.results import CheckError, Outcome, Report, Result
from genk8s.main import app
from genk8s.submission.defaults import Defaults
from genk8s.submission.flags import Flags
from genk8s_trainers.drill.cues import Victim, pause_before, steps_lasting
from genk8s_trainers.family import DRILL, MAIN_PRESET, find_family
from genk8s_trainers.hardware.records import Defect, Finding, HardwareRecords, NodeCheck
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempt_log import AttemptLog
from genk8s_trainers.runs.attempts import Attempt, AttemptProgress, Claim
from genk8s_trainers.store import open_store
from tests.support.programs import invoke

ON_GPUS = Plan(2, 1, 600)


@given(st.floats(1, 5000))
def test_the_model_outlasts_every_wait(seconds):
    assert sum(map(pause_before, range(steps_lasting(seconds)))) > seconds - 1e-6


@given(st.integers(1, 1000), st.integers(0, 64))
def test_every_size_has_valid_settings(nodes, gpus):
    plan = Plan(nodes, gpus, 60)
    find_family(DRILL).resolve(MAIN_PRESET, None, plan.overrides).check_world_size(plan.ranks)


def test_the_model_is_not_listed():
    assert "drill" not in json.dumps(json.loads(invoke("families", "--json").stdout))


def test_it_has_the_placement_flags_of_submit():
    flags = {flag for each in typer.main.get_command(app).commands["drill"].params for flag in each.opts}
    assert {"--kind", "--queue", "--toleration", "--secret", "--resource", "--pod-patch", "--cpu", "-n"} <= flags
    assert not {"--via", "--skip-checks", "--after", "--preset"} & flags


def run_with(folder, *attempts):
    """Each attempt is the time of each of its steps."""
    run = Run(str(folder))
    for number, times in enumerate(attempts, 1):
        Attempt(run.store, number).claim(Claim("job", 1, 0, 0, {}, "", ""))
        (claimed := Future()).set_result(number)
        log = AttemptLog(run.store, claimed)
        log.progress = AttemptProgress(start_step=min(times) - 1, step=max(times))
        for step, time in times.items():
            log.add({"step": step, "time": time})
        log.store()
    return run


def test_the_stall_is_the_gaps_between_attempts_without_the_models_pauses(tmp_path):
    run = run_with(tmp_path, {1: 10, 2: 10.25}, {3: 12.5, 4: 12.75}, {5: 13.5, 6: 13.75})
    recovery = measure(run, run.attempts())
    assert (recovery.step, recovery.lost_steps, recovery.stalled_seconds, recovery.back_at) == (2, 0, 2.5, 13.5)


def test_steps_are_lost_even_if_only_the_victim_knew_of_them(tmp_path):
    run = run_with(tmp_path, {1: 10, 2: 10.25}, {3: 20})
    assert measure(run, run.attempts()).lost_steps == 0
    assert measure(run, run.attempts(), Victim("host", 1, 7, 12)).lost_steps == 5


@pytest.fixture
def records(tmp_path):
    records = HardwareRecords(open_store(str(tmp_path)), "job")
    records.write_check(NodeCheck("a", "pod-0", ["H100"], "580.1"))
    return records


def test_sound_gpus_pass_and_several_models_are_a_warning(records):
    hardware.refuse_bad_nodes(records.describe())
    assert hardware.judge_driver({"nodes": records.describe()}, ON_GPUS) == Outcome(
        Result.OK, "Driver 580.1, with H100."
    )
    records.write_check(NodeCheck("b", "pod-1", ["A100"], "580.1"))
    assert hardware.judge_driver({"nodes": records.describe()}, ON_GPUS).result == Result.WARNING


@pytest.mark.parametrize(("devices", "check"), [([], "driver"), (["H100"], "nodes")])
def test_a_failed_node_is_named_in_its_row(records, devices, check):
    records.write_check(NodeCheck("b", "pod-1", devices, "535.2", "Node b is bad."))
    records.write_check(NodeCheck("c", "pod-2", ["H100"], "580.1"))
    records.write_eviction(Finding("c", Defect.CORRUPT, "Node c differs."))
    with pytest.raises(CheckError, match=r"^Node b is bad\..* Also at fault: c\.$") as raised:
        hardware.refuse_bad_nodes(records.describe())
    assert raised.value.check == check


@pytest.mark.parametrize(("transport", "result"), [("NCCL over TCP", "warning"), ("NCCL over RDMA", "ok")])
def test_gpus_without_rdma_are_a_warning_which_passes(transport, result):
    network = {"transport": transport, "bytes_per_second": 2e9, "ranks": 2}
    report = Report({"network": hardware.judge_network({"network": network}, ON_GPUS)})
    assert report.has_passed
    assert report.as_table().splitlines()[1].split()[:2] == ["network", result]
    assert "2 GB/s" in report.as_table()


def test_its_default_image_is_the_base():
    flags = Flags(None, None, "2", 0, None, None, None, None, None, None, None, None, 30, None)
    spec = flags.to_spec(DRILL, ()).completed(Defaults(bucket="s3://a", image_registry="team", image_tag="1"), "ml")
    assert spec.image == "team/genk8s-base:1"
