import json
import shutil
from pathlib import Path

from tests.support.programs import invoke
from tests.support.training import TOY

FOLDER = Path(__file__).parent


def test_a_sweep_of_version_1_opens_and_its_command_finds_it_finished(tmp_path):
    out = shutil.copytree(FOLDER / "sweep-v1", tmp_path / "sweep")
    search = ["--trials", 3, "--vary", "optim.lr=log:0.001:0.1", "--metric", "loss", "--halving"]
    assert "trial 00" in invoke("sweep", TOY, "train.steps=4", *search, "--out", out).stdout
    summary = json.loads(invoke("inspect", out, "--json").stdout)
    assert (summary["counts"], summary["steps"]) == ({"finished": 2, "stopped": 1}, 10)
    assert summary["best"]["settings"] == {"optim.lr": 0.035}
