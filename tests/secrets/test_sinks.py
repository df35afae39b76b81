"""A family prints and raises secrets in real processes, and none reaches the terminal, the run or a page."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from genk8s_trainers.runs import Run
from genk8s_trainers.runs.settings import latest_settings
from tests.secrets.made_up import key_lines, private_key, url
from tests.support.programs import ROOT, genk8s
from tests.support.training import train

ENVIRONMENT = {"hub_token": "made-up-token", "HTTP_MIRROR": url("made-up-password")}
LEAKY = """
import os, sys, warnings
from pathlib import Path
from tests.support.toy import Toy

print("importing with", os.environ["hub_token"])

class Leaky(Toy):
    def load_data(self):
        warnings.warn(os.environ["HTTP_MIRROR"])
        for line in Path("deploy").read_text().splitlines():
            print(line, file=sys.stderr)
        if "NATIVE" in os.environ:
            os.system("echo natively $hub_token; cat deploy")
        raise RuntimeError(f"401 for {os.environ['hub_token']!r}")
"""


def leaks(text):
    return [secret for secret in ("made-up", *key_lines()) if secret in text]


def stored_text(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("command", "native"),
    [(["genk8s", "run"], {"NATIVE": "1"}), (["genk8s_trainers"], {})],
    ids=["launcher", "torchrun"],
)
def test_a_failing_run_shows_and_stores_no_secret(tmp_path, command, native):
    (tmp_path / "leaky.py").write_text(LEAKY)
    (tmp_path / "deploy").write_text(private_key())
    path = os.pathsep.join([str(ROOT), *sys.path])
    result = subprocess.run(
        [sys.executable, "-m", *command, "leaky.py:Leaky", "--out", "run", "recovery.max_failures=1"],
        env=os.environ | ENVIRONMENT | native | {"PYTHONPATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    shown, stored = result.stdout + result.stderr, stored_text(tmp_path / "run")
    assert not leaks(shown + stored)
    for masked in ("importing with ***", url("***"), "401 for '***'", *["natively ***"] * len(native)):
        assert masked in shown
    assert "401 for '***'" in stored


def test_what_an_old_run_stored_opens_and_is_not_shown(tmp_path):
    out, mirror = tmp_path / "run", url("made-up")
    train(out, "train.stop_at=2")
    attempt = next(out.glob("attempts/*"))
    claim = json.loads((attempt / "claim.json").read_text())
    claim["config"]["track"]["wandb_entity"] = mirror
    (attempt / "claim.json").write_text(json.dumps(claim))
    (attempt / "error.json").write_text(json.dumps({"message": mirror, "traceback": private_key()}))
    (attempt / "logs").mkdir()
    (attempt / "logs/rank-00000-000000.log").write_text(f"{mirror}\n{private_key()}")
    assert latest_settings(Run(str(out)))["track.wandb_entity"] == mirror

    genk8s("report", out, "--out", tmp_path / "page.html")
    summary = genk8s("inspect", out, "--json").stdout
    for text in ((tmp_path / "page.html").read_text(), summary, genk8s("logs", out).stdout):
        assert url("***") in text
        assert not leaks(text)
    assert json.loads(summary)["weights_sha256"] == Run(str(out)).checkpoints.good()[0].weights_sha256


def test_trackers_get_no_secret_of_the_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("GENK8S_SECRET_PLACE", "made-up-place")
    trackers = ("track.wandb=true", "track.tensorboard=true", "track.close_seconds=300")
    train(tmp_path, *trackers, "train.stop_at=2", "data.path=/data/made-up-place")
    segments = [zipfile.ZipFile(path) for path in tmp_path.rglob("*.zip")]
    for_wandb = b"".join(segment.read(name) for segment in segments for name in segment.namelist() if name[-1] != "/")
    for recorded in (for_wandb, b"".join(path.read_bytes() for path in tmp_path.rglob("events.out.*"))):
        assert b"/data/***" in recorded
        assert b"made-up" not in recorded
