"""Dictionaries and tuples among the settings, through every command that stores or shows them."""

from pathlib import Path

import pytest
import yaml

import genk8s
from genk8s.submission.manifests import worker_template
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.cli.submission.plans import as_the_kubelet_passes
from tests.inference import own
from tests.support.programs import invoke
from tests.support.training import train

RICH = f"{own.__file__}:Rich"


def changes_of(run):
    return [(each["key"], each["old"], each["new"]) for each in summarize(Run(str(run)))["changes"]]


def settings_in(run):
    return genk8s.load(run).sample(1)["settings.txt"].decode()


def test_they_last_through_a_resume_a_fork_and_an_import(tmp_path):
    run, fork = tmp_path / "run", tmp_path / "fork"
    train(run, "weights={}", "names={}", "widths.3=4", "train.steps=9", "train.stop_at=1", family=RICH)
    train(run, "train.stop_at=2", family=RICH)
    assert changes_of(run) == []
    assert settings_in(run) == "({}, {10: (1, 2), 2: (), 3: (4,)}, {}, (0.9, 0.99))"
    for change in ("widths.2=1", "widths={}", "names.b=1"):
        with pytest.raises(UserError, match=r"trained with other settings: (widths|names)"):
            invoke("run", RICH, "--out", run, change)

    train(run, "weights.b=2", "betas=0,1", "train.stop_at=3", family=RICH)
    assert changes_of(run) == [("weights.b", None, 2.0), ("betas", [0.9, 0.99], [0.0, 1.0])]
    assert "weights.b (null, now 2.0)" in invoke("inspect", run).stdout
    invoke("report", run, "--out", tmp_path / "report.html")
    assert "<th>weights.b<td>2.0" in (tmp_path / "report.html").read_text()

    invoke("fork", run, "--out", fork, "weights.c=3")
    train(fork, "train.stop_at=4", family=RICH)
    assert changes_of(fork) == [("weights.c", None, 3.0)]
    assert settings_in(fork) == "({'b': 2.0, 'c': 3.0}, {10: (1, 2), 2: (), 3: (4,)}, {}, (0.0, 1.0))"

    invoke("export", run, "--out", tmp_path / "m.safetensors")
    invoke("import", RICH, "--weights", tmp_path / "m.safetensors", "--out", tmp_path / "of-file")
    assert settings_in(tmp_path / "of-file") == "({'a': 1.0}, {10: (1, 2), 2: (), 3: (4,)}, {}, (0.9, 0.99))"
    invoke("import", RICH, "--weights", run, "--out", tmp_path / "of-run")
    assert settings_in(tmp_path / "of-run") == settings_in(run)


def test_explain_shows_each_as_one_setting():
    assert '# By level.\nwidths: {"10": [1, 2], "2": []}\n' in invoke("config", RICH, "--explain").stdout


def test_a_config_file_travels_to_the_pods(tmp_path):
    (file := tmp_path / "c.yaml").write_text("weights: {}\nnames: {a: '1', b: [2]}\nwidths.7: [1]\nbetas: [0, 1]")
    shown = invoke(
        "submit",
        RICH,
        "--code",
        Path(own.__file__).parent,
        "--config",
        file,
        "names.c=3",
        "--out",
        "s3://b/r",
        "--dry-run",
        "--image",
        "i",
    ).stdout
    (job,) = (each for each in yaml.safe_load_all(shown) if each["kind"] in ("Job", "PyTorchJob"))
    words = map(as_the_kubelet_passes, worker_template([job])["spec"]["containers"][0]["args"])
    sent, family = [word for word in words if "=" in word], find_family(RICH)
    assert repr(family.resolve("main", None, sent)) == repr(family.resolve("main", file, ["names.c=3"]))
