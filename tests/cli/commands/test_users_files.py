"""`report`, `export` and `sync` replace only what they wrote."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

from genk8s_trainers.errors import UserError
from genk8s_trainers.store import open_store
from tests.support.programs import invoke

STORED = Path(__file__).parents[2] / "stored"
RUN = STORED / "run-v1"


def assert_kept(store, name, content, *command):
    store.write(name, content)
    with pytest.raises(UserError, match="exists"):
        invoke(*command)
    assert store.read(name) == content


def test_a_report_replaces_only_an_unedited_report(location):
    store, command = open_store(location), ("report", RUN, "--out", f"{location}/r.html")
    assert [invoke(*command).exit_code for _ in range(2)] == [0, 0]
    page = store.read("r.html")
    for content in (b"", b"<!doctype html><title>Mine</title>", page.replace(b"<body>", b"<body>Note"), page + b"Note"):
        assert_kept(store, "r.html", content, *command)
    store.write("r.html", page.rpartition(b"<!--")[0])
    invoke(*command)
    assert b"<!-- genk8s report" in store.read("r.html")


def test_force_replaces_only_an_export(location):
    store, command = open_store(location), ("export", RUN, "--out", f"{location}/m.safetensors", "--force")
    assert [invoke(*command).exit_code for _ in range(2)] == [0, 0]
    for content in (b"", b"mine, and no weights", safetensors.torch.save({"a": torch.ones(1)}, {"format": "pt"})):
        assert_kept(store, "m.safetensors", content, *command)


@pytest.mark.parametrize("name", ["tensorboard/events.out.tfevents.1", "wandb/offline-run-1/run.wandb"])
def test_sync_keeps_a_file_that_differs(tmp_path, name):
    run = open_store(str(shutil.copytree(RUN, tmp_path / "run")))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("run.wandb", "ours")
    run.write("trackers/wandb/1.zip", packed.getvalue())
    run.write("trackers/tensorboard/events.out.tfevents.1", b"ours")
    command = ("sync", run.url, "--to", tmp_path / "to")
    assert [invoke(*command).exit_code for _ in range(2)] == [0, 0]
    assert (tmp_path / "to" / name).read_bytes() == b"ours"
    assert_kept(open_store(str(tmp_path / "to")), name, b"mine", *command)


def test_clearing_half_written_files_spares_the_users(tmp_path):
    (store := open_store(str(tmp_path))).write("checkpoints/download.partial", b"mine")
    store.abort_uploads("checkpoints/")
    assert store.read("checkpoints/download.partial") == b"mine"
