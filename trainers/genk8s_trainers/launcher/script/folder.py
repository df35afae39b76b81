"""A node's own copy of a script's output: the folder that GENK8S_OUTPUT names."""

import contextlib
import hashlib
import itertools
import mmap
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from genk8s_trainers.launcher.script.watcher import Stamp
from genk8s_trainers.runs.output import Files, Output, StoredFile, folders_of, stays_inside
from genk8s_trainers.store import is_remote
from genk8s_trainers.utils.cache_dir import cache_folder


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.known: dict[str, tuple[Stamp, StoredFile]] = {}
        """The files that need not be read or fetched again, as long as they have this stamp."""

    def scan(self) -> dict[str, Stamp]:
        found = {}
        for folder, folders, files in os.walk(self.path):
            for name in (*folders, *files):
                path = f"{folder}/{name}"[len(str(self.path)) + 1 :]
                if stamp := self.stamp(path):
                    found[path] = stamp
        return found

    def stamp(self, path: str) -> Stamp | None:
        """None for all but files, and links that lead to a place in this folder."""
        full = f"{self.path}/{path}"
        with contextlib.suppress(OSError):
            status = os.lstat(full)
            if stat.S_ISREG(status.st_mode):
                return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)
            if stat.S_ISLNK(status.st_mode):
                parent = Path(full).parent
                if stays_inside(path, link := os.path.relpath(parent / Path(full).readlink(), parent)):
                    return Stamp(0, status.st_mtime_ns, status.st_ino, link)
        return None

    def restore(self, output: Output, files: Files) -> None:
        """Make the folder hold these files and nothing else."""
        same = {
            path for path, (stamp, file) in self.known.items() if (stamp, file) == (self.stamp(path), files.get(path))
        }
        needed = same | {folder for path in same for folder in folders_of(path)}
        for folder, folders, names in os.walk(self.path, topdown=False):
            for path in (Path(folder, name) for name in (*names, *folders)):
                if path.relative_to(self.path).as_posix() not in needed:
                    path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        output.download(files, self.path, same)
        self.known = {path: (stamp, files[path]) for path, stamp in self.scan().items()}

    def drop_partial_line(self, path: str) -> bool:
        """Cut a log whose writer has died back to its last whole line. False if it has none."""
        with contextlib.suppress(OSError, ValueError), (self.path / path).open("r+b") as file:
            with mmap.mmap(file.fileno(), 0) as content:
                end = content.rfind(b"\n") + 1
            file.truncate(end)
            return end > 0
        return False

    def set_aside(self) -> Path:
        """Keep files that the run did not take from being removed."""
        return self.path.rename(f"{self.path}-unstored-{time.time_ns()}")


@contextlib.contextmanager
def output_folder(run_url: str) -> Iterator[OutputFolder]:
    """Its path is the same on every node and after every restart, because checkpoints may hold absolute paths."""
    place = run_url if is_remote(run_url) else str(Path(run_url).resolve())
    name, home = hashlib.sha256(os.fsencode(place)).hexdigest()[:16], cache_folder("output").resolve()
    home.mkdir(parents=True, exist_ok=True)
    # Nodes that share a machine or a home folder each take one of their own.
    for number in itertools.count():
        path = home / f"{name}-{number}"
        with contextlib.suppress(Timeout):
            (lock := FileLock(path.with_suffix(".lock"))).acquire(blocking=False)
            break
    try:
        yield OutputFolder(path)
    finally:
        shutil.rmtree(path, ignore_errors=True)
        lock.release()
