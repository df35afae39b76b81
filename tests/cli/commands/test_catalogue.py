"""`genk8s runs`."""

import json
import shutil
import threading

import pytest

from genk8s.commands import catalogue
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.catalogue import listing_of
from genk8s_trainers.runs.finding import find_runs
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import open_store
from tests.support.programs import ROOT, invoke
from tests.support.training import TOY, copy_run, train


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    top = tmp_path_factory.mktemp("study")
    train(top / "slow", "optim.lr=0.001", "train.stop_at=10")
    for stop in (10, 20, 30):
        train(top / "sweep/trials/000", "eval.every_steps=10", "checkpoint.keep_best=loss", f"train.stop_at={stop}")
    # This attempt has nothing to train, and so no score of its own.
    train(top / "sweep/trials/000")
    invoke("eval", top / "slow", "--family", TOY)
    shutil.copytree(ROOT / "tests/stored/script-run-v1", top / "script")
    return top


def listed(*arguments):
    return {entry["name"]: entry for entry in json.loads(invoke("runs", *arguments, "--json").stdout)}


def test_runs_at_any_depth_are_listed_as_inspect_shows_them(study, location):
    copy_run(study, location)
    entries = listed(location)
    assert entries.keys() == {"slow", "sweep/trials/000", "script"}
    for name, entry in entries.items():
        summary = summarize(Run(entry["run"]))
        facts = ("family", "state", "step", "total_steps", "best")
        assert [entry[fact] for fact in facts] == [summary[fact] for fact in facts]
        assert entry["scores"].get("loss") == summary["metrics"].get("loss")
        assert entry["bytes"] == sum(open_store(str(study / name)).sizes().values())
    assert (
        entries["slow"]["scores"]["scored/loss"]
        == summarize(Run(str(study / "slow")))["evaluations"][0]["scores"]["loss"]
    )
    assert (
        entries["sweep/trials/000"]["scores"]["eval/loss"]
        == Run(str(study / "sweep/trials/000")).history()[-1]["eval/loss"]
    )
    header = invoke("runs", location).stdout.splitlines()[0]
    assert header.split() == [
        "RUN",
        "FAMILY",
        "STATE",
        "STEP",
        "loss",
        "eval/loss",
        "scored/loss",
        "BEST",
        "SIZE",
        "AGE",
    ]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("", "sweep/trials/000 slow script"),
        ("--sort loss", "sweep/trials/000 slow script"),
        ("--sort loss --reverse", "slow sweep/trials/000 script"),
        ("--sort optim.lr --family toy", "slow sweep/trials/000"),
        ("--state stopped --family toy", "slow"),
        ("--where optim.lr=1e-3", "slow"),
        ("--where step>=10 --where step<30", "slow"),
        ("--where checkpoint.keep_best=loss --where age<1d --where size>1KiB", "sweep/trials/000"),
        ("--where size>1GiB", ""),
    ],
)
def test_sorting_and_filtering(study, options, names):
    assert list(listed(study, *options.split())) == names.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sort los", "loss"),
        ("--state done", "finished"),
        ("--where loss", "compares nothing"),
        ("--where age>old", "7d"),
    ],
)
def test_mistakes_are_named(study, options, message):
    with pytest.raises(UserError, match=message):
        invoke("runs", study, *options.split())


def test_what_cannot_be_read_is_a_row_and_other_folders_are_passed_over(study, tmp_path):
    faults = {
        "cut": ("run.json", '{"fami'),
        "newer": ("run.json", '{"format_version": 99, "family": "toy"}'),
        "headless": ("run.json", "{}"),
        "typed": ("attempts/000001/progress.json", '{"time": "noon"}'),
        "no\x1b[2J\nweights": ("checkpoints/0000000010-000001/model-00000.safetensors", ""),
    }
    for name, (key, content) in faults.items():
        (shutil.copytree(study / "slow", tmp_path / name) / key).write_text(content)
    shutil.copytree(study / "slow", tmp_path / "other-tool/whole")
    (tmp_path / "other-tool/run.json").write_text('{"status": "COMPLETED"}')
    shutil.copytree(study / "slow", tmp_path / "other-tool/whole/inside")
    shutil.copytree(study / "slow", tmp_path / ".trash/old")
    (tmp_path / "circle").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(study / "slow")
    entries = listed(tmp_path)
    expected = dict.fromkeys(faults, "damaged") | {"newer": "newer", "other-tool/whole": "stopped", "linked": "stopped"}
    assert {name: entry["state"] for name, entry in entries.items()} == expected
    text = invoke("runs", tmp_path).stdout
    assert "Upgrade genk8s" in text
    assert "no?[2J weights" in text


def test_without_a_prefix_it_lists_the_local_runs_and_the_bucket(study, tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert invoke("runs").stdout == "There are no runs in ./runs.\n"
    with pytest.raises(UserError, match="no folder"):
        invoke("runs", "runs")
    for place in ("runs/here", f"{bucket}/runs/there", f"{bucket}/data/unsearched"):
        copy_run(study / "slow", place)
    assert listed().keys() == {"runs/here"}
    monkeypatch.setattr(catalogue, "platform_bucket", lambda *_: bucket)
    assert listed().keys() == {"runs/here", f"{bucket}/runs/there"}
    monkeypatch.setattr(catalogue, "platform_bucket", lambda *_: "s3://no-such-bucket")
    assert listed().keys() == {"runs/here"}
    assert "bucket is left out" in invoke("runs").stderr


def test_each_run_takes_a_few_requests_and_they_are_made_in_parallel(tmp_path, proxy, bucket):
    for stop in range(2, 13, 2):
        train(tmp_path, "checkpoint.keep_every=2", f"train.stop_at={stop}")
    for number in range(4):
        copy_run(tmp_path, f"{bucket}/runs/{number}")
    together, progress = threading.Barrier(4, timeout=60), []

    def wait_for_the_others(exchange):
        if exchange.path.endswith("/claim.json"):
            together.wait()

    proxy.rule, proxy.seen = wait_for_the_others, []
    entries = find_runs(open_store(f"{bucket}/runs"), listing_of, lambda *counts: progress.append(counts))
    assert [entry.step for entry in entries] == [12] * 4
    assert len(proxy.seen) == 2 + 4 * 6
    assert progress == [(done, 5) for done in range(1, 6)]
