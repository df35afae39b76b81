"""A live run is not taken by accident, and a dead one needs no ceremony."""

import shutil
import tempfile
import time

import pytest

from genk8s_trainers.runs import Run, leases
from genk8s_trainers.runs.leases import LiveRunError
from tests.support.job import RECIPE, causes
from tests.support.programs import assert_refused, genk8s, program, wait_for
from tests.support.training import TOY, train


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Call it to go on as another machine, which cannot see this one's locks. Leases beat 50 times as fast."""
    monkeypatch.setattr(leases, "PROGRESS_SECONDS", 0.1)
    monkeypatch.setattr(leases, "SILENCE_SECONDS", 2.0)
    (tmp_path / "other-tmp").mkdir()
    return lambda: monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "other-tmp"))


def test_a_second_command_is_refused_even_during_start_up_and_a_kill_frees_the_run(new_job, tmp_path):
    job = new_job(tmp_path / "run")
    job.switch("hold-startup").touch()
    command = [program("genk8s"), "run", TOY, "--out", job.out, *RECIPE]
    first = job.start(*command)
    wait_for(job.switch("in-startup").exists, "the start-up")
    assert_refused(genk8s("run", TOY, "--out", job.out, check=False), "is training")
    job.switch("hold-startup").unlink()
    job.wait_until_training(1)
    first.kill()
    second = job.start(*command)
    assert causes(job.finish(may_redo=True)) == ["lost", "finished"]
    assert "Watching" not in second.output
    assert Run(job.out).store.sizes("leases/") == {}


def test_from_another_machine_a_lease_counts_while_it_changes(location, elsewhere):
    with Run(location).leases.held("first"):
        elsewhere()
        Run(location).leases.check("first")
        with pytest.raises(LiveRunError, match="is training"):
            train(location)
        assert not Run(location).exists()
    Run(location).leases.check("second")


def test_a_silent_lease_of_another_machine_is_waited_out_once_and_cleared(tmp_path, elsewhere, caplog):
    caplog.set_level("INFO")
    run = Run(str(tmp_path / "run"))
    train(run.url, "train.stop_at=2")
    run.store.write_json("leases/killed/abc.json", {"host": "gone", "since": 0, "time": time.time()})
    train(run.url)
    assert caplog.text.count("Watching") == 1
    assert run.store.sizes("leases/") == {}


def test_a_copy_of_a_live_run_is_free_and_a_link_to_it_is_not(tmp_path, elsewhere):
    with Run(str(tmp_path / "run")).leases.held("first"):
        (tmp_path / "link").symlink_to(tmp_path / "run")
        shutil.copytree(tmp_path / "run/leases", tmp_path / "copy/leases", ignore=shutil.ignore_patterns(".*"))
        train(tmp_path / "copy", "train.steps=1")
        with pytest.raises(LiveRunError):
            train(tmp_path / "link")


def test_of_two_that_start_together_the_earlier_goes_on(tmp_path, monkeypatch):
    first, second = Run(str(tmp_path)).leases, Run(str(tmp_path)).leases
    check = second.check
    # The second has looked before the first wrote its lease.
    monkeypatch.setattr(second, "check", lambda job, before=None: before and check(job, before=before))
    with first.held("first"):
        with pytest.raises(LiveRunError), second.held("second"):
            pass
        first.check("first")
