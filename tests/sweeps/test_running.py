"""Sweeps of the toy, by the real command."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.store import open_store
from genk8s_trainers.sweeps.record import Sweep
from tests.support.programs import assert_refused, genk8s, invoke, program, running, wait_for
from tests.support.training import TOY, copy_toy, train, weights_of
from tests.support.wandb_service import start_wandb_service

MOODY = """
import os, pathlib, signal, torch
from toy import Toy

class Moody(Toy):
    def lr_factor(self, step, total_steps):
        width = self.config.width
        if width == 5:
            # An edit in the middle of a sweep must not reach its later trials.
            pathlib.Path("toy.py").write_text("raise SystemExit('edited')")
        if width == 6 and not os.path.exists("mended"):
            raise ZeroDivisionError("six is unlucky")
        if width == 9:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return 1e30 if width == 7 else 1.0
"""


def inspect(location):
    return json.loads(invoke("inspect", location, "--json").stdout)


def test_halving_finds_the_winner_of_the_full_sweep_in_a_third_of_its_steps(tmp_path):
    # Under a falling rate the best trial may look bad until late, which no halving can foresee.
    out, fixed = tmp_path / "sweep", ["train.exact=true", "train.steps=80", "schedule.name=constant"]
    fixed += ["eval.every_steps=80", "log.every_steps=5"]
    vary = ["--vary", "optim.lr=0.0003,0.003,0.03,0.3", "--vary", "width=2,4,8,16"]
    printed = genk8s("sweep", TOY, *fixed, *vary, "--metric", "eval/loss", "--halving", "--out", out).stdout
    summary, full = inspect(out), {}
    for trial in summary["trials"]:
        straight = tmp_path / str(trial["trial"])
        train(straight, *fixed, *(f"{key}={value}" for key, value in trial["settings"].items()))
        full[Run(str(straight)).history()[-1]["eval/loss"]] = trial["settings"], weights_of(straight)
    best = summary["best"]
    assert (best["value"], (best["settings"], weights_of(best["run"]))) == min(full.items())
    trained = [record.progress for trial in summary["trials"] for record in Run(trial["run"]).attempts()]
    assert sum(each.step - each.start_step for each in trained) == summary["steps"] == 400 <= 0.4 * 16 * 80
    assert (summary["state"], summary["counts"]) == ("finished", {"finished": 2, "stopped": 14})
    assert f"its run:     {best['run']}" in printed

    assert "[trial 015] [rank 0] " in invoke("logs", out, "--tail", 1).stdout
    for command in (["sample", out], ["run", TOY, "--out", out]):
        with pytest.raises(UserError, match="is a sweep"):
            invoke(*command)
    with pytest.raises(UserError, match="is a run"):
        invoke("sweep", TOY, *vary, "--metric", "loss", "--out", best["run"])

    invoke("report", out, "--out", tmp_path / "report.html")
    table = (tmp_path / "report.html").read_text().partition("</table>")[0]
    assert re.findall(r'title="(\d{3})"', table) == [f"{trial['trial']:03}" for trial in summary["trials"]]
    assert re.findall(r'class="setting"><button><span class="short" title="(.*?)"', table) == ["optim.lr", "width"]
    train(best["run"], "train.steps=90")
    assert "trained on since, to step 90. Its score is that of step 80" in invoke("inspect", out).stdout
    invoke("delete", best["run"], "--yes")
    assert (inspect(out)["best"]["state"], inspect(out)["best"]["settings"]) == ("deleted", best["settings"])
    shutil.copytree(tmp_path / "0", out / "trials/016")
    assert len(json.loads(invoke("runs", tmp_path / "sweep", "--json").stdout)) == 16
    mine = [out / "notes.txt", out / "results/plot.png", out / "trials/003/notes.txt"]
    for file in mine:
        file.write_text("mine")
    assert "a sweep with 15 runs" in invoke("delete", out, "--yes").stdout
    assert weights_of(out / "trials/016") == weights_of(tmp_path / "0")
    shutil.rmtree(out / "trials/016")
    assert sorted(path for path in out.rglob("*") if path.is_file()) == mine


def test_failed_and_diverged_trials_do_not_end_it_and_the_same_command_tries_the_failed_again(tmp_path):
    copy_toy(tmp_path)
    (tmp_path / "moody.py").write_text(MOODY)
    command = ["sweep", "moody.py:Moody", "train.epochs=4", "--vary", "width=5,6,7,8", "--halving", "--out", "s"]
    assert_refused(genk8s(*command, "--metric", "eval/los", cwd=tmp_path, check=False), "Did you mean 'eval/loss'")
    assert not (tmp_path / "s").exists()

    genk8s(*command, "--metric", "error", "--maximize", cwd=tmp_path)
    trials = {trial["settings"]["width"]: trial for trial in inspect(tmp_path / "s")["trials"]}
    assert {width: trial["state"] for width, trial in trials.items()} == {
        **dict.fromkeys((5, 8), "finished"),
        6: "failed",
        7: "diverged",
    }
    assert "six is unlucky" in trials[6]["reason"]
    assert inspect(tmp_path / "s")["best"]["value"] == max(trials[5]["value"], trials[8]["value"])
    assert [record.progress.step for record in Run(trials[8]["run"]).attempts()] == [1, 12, 24]

    copy_toy(tmp_path)
    (tmp_path / "mended").touch()
    again = genk8s(*command, "--metric", "error", "--maximize", cwd=tmp_path).stdout
    assert "Trial 001 has error" in again
    assert "Trial 002, rung" not in again


def test_two_commands_share_a_sweep_in_s3_and_one_that_is_interrupted_loses_no_step(bucket, tmp_path):
    out, switches = f"{bucket}/sweeps/widths", tmp_path / "switches"
    switches.mkdir()
    (switches / "slow").touch()
    command = [program("genk8s"), "sweep", TOY, "train.exact=true", "train.steps=200", "metrics.port=0"]
    command += ["--vary", "width=3,4", "--metric", "loss", "--out", out]
    environment = os.environ | {"TOY_SWITCHES": str(switches)}
    logs = tmp_path / "first.log", tmp_path / "second.log"
    with running(command, logs[0], env=environment) as first, running(command, logs[1], env=environment) as second:
        wait_for(lambda: all("step 2/200" in log.read_text() for log in logs), "both to train")
        assert (inspect(out)["state"], inspect(out)["counts"]) == ("running", {"running": 2})
        with pytest.raises(UserError, match="Stop that first"):
            invoke("delete", out, "--yes")
        first.send_signal(signal.SIGINT)
        assert (first.wait(120), "same command goes on" in logs[0].read_text()) == (1, True)
        (switches / "slow").unlink()
        assert second.wait(120) == 0, logs[1].read_text()
    trials = inspect(out)["trials"]
    spans = [[(each.progress.start_step, each.progress.step) for each in Run(t["run"]).attempts()] for t in trials]
    (whole,), (before, after) = sorted(spans, key=len)
    assert (whole, before[0], after) == ((0, 200), 0, (before[1], 200))
    for trial in trials:
        train(
            tmp_path / str(trial["trial"]), "train.exact=true", "train.steps=200", f"width={trial['settings']['width']}"
        )
        assert weights_of(trial["run"]) == weights_of(tmp_path / str(trial["trial"]))
    invoke("delete", out, "--yes")
    assert not open_store(bucket).sizes()


def test_a_sweep_whose_trials_all_fail_may_be_mended_in_place_and_has_a_wandb_group(tmp_path):
    out = tmp_path / "rates"
    command = ["sweep", TOY, "--vary", "optim.lr=0.1", "--metric", "loss", "--out", out]
    failed = genk8s(*command, "points=0", check=False)
    assert (failed.returncode, "No trial has a score. Trial 000: The training set is empty" in failed.stderr) == (
        1,
        True,
    )
    assert inspect(out)["state"] == "failed"
    with start_wandb_service() as service:
        wandb = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{service.server_port}"}
        environment = os.environ | wandb | {"WANDB_API_KEY": "k" * 40}
        genk8s(*command, "points=50", "track.wandb=true", "track.close_seconds=300", env=environment)
    assert (inspect(out)["state"], service.groups) == ("finished", {"rates"})
    with pytest.raises(UserError, match="another sweep"):
        invoke(*command, "points=60")


def test_a_faulty_gpu_is_not_held_against_a_trial_and_training_it_otherwise_by_hand_is(tmp_path):
    copy_toy(tmp_path)
    (tmp_path / "moody.py").write_text(MOODY)
    command = ["sweep", "moody.py:Moody", "--vary", "width=9,8", "--metric", "loss", "--out", "s"]
    assert "gives its trial back" in genk8s(*command, cwd=tmp_path, check=False).stderr
    assert inspect(tmp_path / "s")["counts"] == {"waiting": 2}

    (tmp_path / "moody.py").write_text(MOODY.replace("width == 9", "False"))
    genk8s("run", command[1], "width=8", "optim.lr=0.5", "train.stop_at=3", "--out", "s/trials/001", cwd=tmp_path)
    genk8s(*command, cwd=tmp_path)
    assert "outside the sweep with another optim.lr" in inspect(tmp_path / "s")["trials"][1]["reason"]


@pytest.mark.chaos
def test_a_trial_that_keeps_killing_its_pod_is_given_up(tmp_path):
    copy_toy(tmp_path)
    killer = "        if width == 6:\n            os.killpg(0, signal.SIGKILL)\n        return 1.0\n"
    (tmp_path / "moody.py").write_text(MOODY.partition("        if width == 5")[0] + killer)
    pod = [program("python"), "-m", "genk8s_trainers.sweeps", "moody.py:Moody", "recovery.max_failures=2"]
    pod += ["--vary=width=6,8", "--metric=loss", "--out=s", "--job-id=j"]
    codes = [subprocess.run(pod, cwd=tmp_path, start_new_session=True).returncode for _ in range(3)]
    assert codes == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert "Its pod died 2 times" in Sweep(str(tmp_path / "s")).results()[0, 0].reason
    assert "trial 001" in Run(str(tmp_path / "s")).outcome("j").message
