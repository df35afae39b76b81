"""The commands that need no cluster, as a user types them."""

import json
import os
import pty
import socket
import subprocess
import sys

import pytest
from PIL import Image

from genk8s_trainers.engine.worker import train_alone
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.run_spec import resolve_run_spec
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inference.samples import write_samples
from genk8s_trainers.runs import Run
from genk8s_trainers.store import open_store
from tests.support.programs import assert_refused, genk8s, program
from tests.support.training import TOY, train


def test_train_inspect_and_sample_through_s3(bucket, tmp_path):
    out = f"{bucket}/runs/a b"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"metrics.port={taken.getsockname()[1]}"
        log = genk8s("run", "randar", "--preset", "tiny", "--out", out, port, "checkpoint.keep_steps=5").stdout
    assert "No metrics" in log
    assert "step 40/40  loss" in log
    assert "\x1b" not in log
    summary = json.loads(genk8s("inspect", out, "--json").stdout)
    assert (summary["family"], summary["state"], summary["step"], summary["error"]) == ("randar", "finished", 40, None)
    assert summary["metrics"]["loss"] < 0.8 * Run(out).history()[0]["loss"]

    genk8s("sample", out, "--count", 3, "--step", 5, cwd=tmp_path)
    images = {path.name: Image.open(path).size for path in (tmp_path / "samples/a b-5").glob("*.png")}
    assert "grid.png" in images
    assert list(images.values()).count((8, 8)) == 3
    assert_refused(genk8s("sample", out, "--step", 6, check=False), "step 6", "5, 40")
    assert_refused(genk8s("run", "randar", "--preset", "tiny", "--out", out, "model.dim=32", check=False), "model.dim")


def test_a_terminal_gets_a_progress_bar(tmp_path):
    near, far = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([program("genk8s"), "run", TOY, "--out", tmp_path], stdout=far, env=environment) as process:
        os.close(far)
        shown = b""
        with os.fdopen(near, "rb", 0) as terminal, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert "━".encode() in shown
    assert b" left" in shown
    assert b"step 5/30" not in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "rander"], ["Did you mean 'randar'"]),
        (["run", "randar", "--preset", "tyni"], ["tiny"]),
        (["run", "randar", "optim.rl=1"], ["optim.lr"]),
        (["run", "randar", "train.steps=soon"], ["train.steps", "whole number"]),
        (["run", "randar", "--preset", "main"], ["data.path"]),
        (["run", "randar", "data.path=nowhere"], ["nowhere", "data.path"]),
        (["run", "randar", "--config", "none.yaml"], ["none.yaml"]),
        (["run", "randar", "--out", "s3://no-such-bucket/a"], ["no bucket"]),
        (["run", "randar", "--out", "gs://bucket/a"], ["s3://"]),
        (
            ["run", "randar", "--preset", "tiny", "--procs", "5", "train.exact=true", "train.micro_batch=4"],
            ["4 micro-batches"],
        ),
        (["inspect", "./nowhere"], ["no run"]),
        (["inspect", "~nobodyx/run"], ["does not exist"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_a_mistake_is_refused_and_nothing_is_created(bucket, tmp_path, arguments, words):
    assert_refused(genk8s(*arguments, check=False, cwd=tmp_path), *words)
    assert list(tmp_path.iterdir()) == []


def test_a_fork_takes_other_settings_but_not_another_model_or_a_used_place(tmp_path):
    train(tmp_path / "a", "checkpoint.keep_steps=10", "train.stop_at=20")
    genk8s("fork", tmp_path / "a", "--step", 10, "--out", tmp_path / "b", "optim.lr=0.5")
    config = Run(str(tmp_path / "b")).base_config()
    assert (config["optim"]["lr"], config["train"]["stop_at"]) == (0.5, None)
    assert_refused(genk8s("fork", tmp_path / "a", "--out", tmp_path / "b", check=False), "already a run")
    assert_refused(genk8s("fork", tmp_path / "a", "--out", tmp_path / "c", "width=3", check=False), "width")
    assert not (tmp_path / "c").exists()


def test_sample_replaces_only_its_own_files(tmp_path):
    train(tmp_path / "run", "train.steps=1")
    trained = load_trained(Run(str(tmp_path / "run")))
    for count in (1, 2):
        assert write_samples(trained.task, trained.model, count, open_store(str(tmp_path / "ours"))) == ["outputs.txt"]
    (tmp_path / "outputs.txt").write_text("mine")
    with pytest.raises(UserError, match="not an earlier sample"):
        write_samples(trained.task, trained.model, 1, open_store(str(tmp_path)))
    assert (tmp_path / "outputs.txt").read_text() == "mine"


def test_an_import_of_settings_alone_trains_and_a_data_path_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    genk8s("import", "randar", "--preset", "tiny", "--out", "run", "--", "--log-every", "7")
    request = resolve_run_spec("randar", None, None, ["train.steps=8"], "run")
    train_alone(request.family, request.config, request.out)
    assert [row["step"] for row in Run("run").history()] == [7, 8]
    assert resolve_run_spec("randar", None, None, ["data.path=codes"], "run").config.data.path == str(
        tmp_path / "codes"
    )


def test_an_ascii_terminal_gets_escapes():
    printed = genk8s("config", "randar", "data.name=café", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert "name: caf\\xe9" in printed


def test_the_client_and_the_launcher_do_not_load_torch(tmp_path):
    train(tmp_path, "train.steps=1")
    script = (
        "import sys, genk8s.main, genk8s_trainers.launcher.__main__, genk8s_trainers.rendezvous\n"
        "for command in (['families'], ['config', 'randar', '--explain'], ['inspect', sys.argv[1]]):\n"
        "    genk8s.main.app(command, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True, text=True).stdout
    assert "randar_l_0.3b_llamagen (main)" in output
    assert "train.steps: 1500" in output
