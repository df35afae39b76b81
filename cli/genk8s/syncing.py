"""Fetching what the trackers kept in a run, and sending its offline W&B segments on."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path, PurePosixPath

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.store import DamagedError, open_store

_WANDB, _SYNCED, _TENSORBOARD = "trackers/wandb/", "trackers/wandb-synced/", "trackers/tensorboard/"
_LARGEST_SEGMENT_BYTES = 4 * 2**30


def wandb_segments(run: Run, unsynced_only: bool) -> list[str]:
    synced = set(run.store.children(_SYNCED)) if unsynced_only else set()
    names = (PurePosixPath(name) for name in run.store.children(_WANDB) if not name.startswith("."))
    return [name.stem for name in names if name.suffix == ".zip" and name.stem not in synced]


def unpack_wandb(run: Run, segment: str, folder: Path) -> Path:
    """The segment as a folder that `wandb sync` takes."""
    key, target = f"{_WANDB}{segment}.zip", folder / f"offline-run-{segment}"
    try:
        with zipfile.ZipFile(io.BytesIO(run.store.read(key))) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST_SEGMENT_BYTES:
                raise zipfile.BadZipFile("it unpacks to over 4 GiB")
            for member in archive.infolist():
                parts = PurePosixPath(member.filename).parts
                if member.filename.startswith("/") or ".." in parts:
                    raise zipfile.BadZipFile("a member points outside it")
                if not member.is_dir():
                    _put(target.joinpath(*parts), archive.read(member))
    except zipfile.BadZipFile as error:
        raise DamagedError(f"{run.url}/{key} is damaged: {error}. Remove it to sync the others.") from None
    return target


def fetch_tensorboard(run: Run, folder: Path) -> int:
    names = [name for name in run.store.children(_TENSORBOARD) if name.startswith("events.")]
    for name in names:
        _put(folder / name, run.store.read(_TENSORBOARD + name))
    return len(names)


def _put(path: Path, content: bytes) -> None:
    """Write a file unless it exists. Trackers' files never change, so one with other content is not ours to replace."""
    if not os.path.lexists(path):
        open_store(str(path.parent)).write(path.name, content)
    elif path.read_bytes() != content:
        raise UserError(f"{path} exists, and differs from the run's file. Move it away, or choose another --to.")


def send_to_wandb(run: Run, segments: list[str], scratch: Path) -> None:
    """Upload the segments in order, and record each in the run so that none is sent twice."""
    for segment in segments:
        folder = unpack_wandb(run, segment, scratch)
        subprocess.run([sys.executable, "-P", "-m", "wandb", "sync", str(folder)], cwd=scratch, check=False)
        # `wandb sync` may exit 0 after a failure, but it leaves this marker file only after a success.
        if not any(folder.glob("*.wandb.synced")):
            raise Genk8sError(f"W&B did not take segment {segment}; see above. Check `wandb login` and sync again.")
        run.store.write(_SYNCED + segment, b"")
