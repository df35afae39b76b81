import logging
import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from genk8s_trainers.monitoring import trackers
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.deletion import plan_deletion
from tests.support.programs import genk8s
from tests.support.training import train, undisturbed_weights, weights_of
from tests.support.wandb_service import start_wandb_service

PATIENT = "track.close_seconds=300"


@pytest.fixture
def service():
    with start_wandb_service() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.environment = {"WANDB_MODE": "online", "WANDB_BASE_URL": address, "WANDB_API_KEY": "k" * 40}
        yield server


def test_a_resumed_run_is_recorded_offline_with_no_step_dropped_and_is_synced_once(tmp_path, service):
    out, both = tmp_path / "run", ("track.wandb=true", "track.tensorboard=true", PATIENT)
    # Like an attempt that was killed before its trackers stored anything.
    train(out, "train.stop_at=10", "checkpoint.keep_steps=10")
    train(out, *both, "train.stop_at=20", "preview.every_steps=20")
    next(out.glob("checkpoints/0000000020-*/manifest.json")).unlink()
    train(out, *both)
    expected = [*range(1, 21), *range(11, 31)]

    genk8s("sync", out, "--to", tmp_path / "files")
    events = EventAccumulator(str(tmp_path / "files/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == expected
    assert "previews/outputs.txt/text_summary" in events.Tags()["tensors"]
    assert list((tmp_path / "files/wandb").glob("*/files/media/html/previews/*.html"))

    environment = os.environ | service.environment
    service.refuses = True
    refused = genk8s("sync", out, env=environment, check=False)
    assert (refused.returncode, service.rows) == (1, [])
    service.refuses = False
    genk8s("sync", out, env=environment)
    assert "nothing for W&B" in genk8s("sync", out, env=environment).stdout
    rows = [row for row in service.rows if "loss" in row]
    assert [row["global_step"] for row in rows] == expected
    assert [row["loss"] for row in rows[-20:]] == [row["loss"] for row in Run(str(out)).history()[10:]]
    assert len({row["run"] for row in rows}) == 1
    assert plan_deletion(Run(str(out))).others == []


def test_online_attempts_share_one_wandb_run(tmp_path, service, monkeypatch):
    for name, value in service.environment.items():
        monkeypatch.setenv(name, value)
    train(tmp_path, "track.wandb=true", PATIENT, "train.stop_at=10")
    train(tmp_path, "track.wandb=true", PATIENT)
    assert {row["global_step"] for row in service.rows} == set(range(1, 31))
    assert len({row["run"] for row in service.rows}) == 1
    assert not any(b"k" * 40 in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_trackers_that_fail_or_hang_do_not_stop_training(tmp_path, monkeypatch, caplog):
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trackers, "TRACKERS", {"wandb": "stuck:Tracker"})
    with caplog.at_level(logging.WARNING):
        train(tmp_path / "hung", "track.wandb=true", "track.close_seconds=1")
        monkeypatch.setattr(trackers, "TRACKERS", {"wandb": "missing:Tracker"})
        train(tmp_path / "failed", "track.wandb=true", PATIENT)
    assert "did not finish" in caplog.text
    assert "ended with status 1" in caplog.text
    assert weights_of(tmp_path / "hung") == weights_of(tmp_path / "failed") == undisturbed_weights()


def test_trackers_are_off_unless_asked_for(tmp_path):
    train(tmp_path, "train.steps=2")
    assert not (tmp_path / "trackers").exists()
