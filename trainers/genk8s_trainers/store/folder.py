"""A store in a folder, on a local disk or a shared file system."""

import contextlib
import errno
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from genk8s_trainers.store.base import MissingKeyError, Store, StoreAccessError, StoreError

_PARTIAL = ".partial"
_STAGED = re.compile(r"\.[0-9a-f]{32}\.partial")
_FOLDER_RETRIES = 20
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.url = str(root)
        self._root = root.absolute()

    def read(self, key: str) -> bytes:
        with self._explained("read", key):
            return (self._root / key).read_bytes()

    def read_range(self, key: str, start: int, length: int) -> bytes:
        with self._explained("read", key), (self._root / key).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def write(self, key: str, content: bytes | memoryview) -> None:
        with self._explained("write", key), self._staged(key, content) as staged:
            staged.replace(self._root / key)

    def create(self, key: str, content: bytes) -> bool:
        with self._explained("write", key), self._staged(key, content) as staged:
            try:
                # Unlike a rename, a link fails if the name is taken, on NFS too.
                (self._root / key).hardlink_to(staged)
            except FileExistsError:
                return self._holds(key, content)
        return True

    def sizes(self, prefix: str = "") -> dict[str, int]:
        found = {}
        with self._explained("list", prefix):
            for path in self._files(self._root / prefix):
                if not _STAGED.fullmatch(path.name):
                    with contextlib.suppress(FileNotFoundError):
                        found[path.relative_to(self._root).as_posix()] = path.stat().st_size
        return dict(sorted(found.items()))

    def children(self, prefix: str = "") -> list[str]:
        with self._explained("list", prefix):
            return sorted(path.name for path in _entries(self._root / prefix) if not _STAGED.fullmatch(path.name))

    def below(self, path: str) -> "FolderStore":
        return FolderStore(Path(self.url, path))

    def folders(self) -> dict[str, bool]:
        with self._explained("list", ""):
            return {path.name: path.is_symlink() for path in _entries(self._root) if path.is_dir()}

    def inventory(self) -> dict[str, int | None]:
        found, folders = dict[str, int | None](), [self._root]
        with self._explained("list", ""):
            while folders:
                for path in _entries(folders.pop()):
                    with contextlib.suppress(FileNotFoundError):
                        if stat.S_ISDIR((status := path.lstat()).st_mode):
                            folders.append(path)
                        else:
                            size = status.st_size if stat.S_ISREG(status.st_mode) else None
                            found[path.relative_to(self._root).as_posix()] = size
        return dict(sorted(found.items()))

    def drop_empty_folders(self, names: Iterable[str]) -> None:
        for top in (self._root / name for name in names if not (self._root / name).is_symlink()):
            for folder, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._explained("delete", key):
                _remove(self._root / key)

    def abort_uploads(self, prefix: str, keep: str | None = None) -> None:
        with self._explained("list", prefix):
            for path in self._files(self._root / prefix):
                if _STAGED.fullmatch(path.name) and not (keep and keep in path.relative_to(self._root).as_posix()):
                    _remove(path)

    def _files(self, folder: Path) -> Iterator[Path]:
        # Path.rglob would silently skip a folder that cannot be read, as if it were empty.
        for path in _entries(folder):
            if path.is_dir():
                yield from self._files(path)
            else:
                yield path

    @contextlib.contextmanager
    def _staged(self, key: str, content: bytes | memoryview) -> Iterator[Path]:
        """Put `content` on disk beside its final place, so that one atomic step can publish it."""
        folder = (self._root / key).parent
        staged = folder / f".{uuid.uuid4().hex}{_PARTIAL}"
        try:
            with _open_new(staged) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)
        # The folder is gone if another process has deleted the key already.
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = Path(self.url) / key
            if action == "read" and error.errno == errno.ENOENT:
                raise MissingKeyError(f"{path} does not exist.") from None
            message = f"Cannot {action} {path}: {error.strerror}."
            if error.errno in _REFUSALS:
                raise StoreAccessError(f"{message} Check that {self.url} is a folder that you may use.") from None
            if error.errno == errno.EFBIG:
                raise StoreAccessError(f"{message} Raise `ulimit -f`, or use a disk that takes larger files.") from None
            raise StoreError(f"{message} Check the disk and its free space.") from None


def _open_new(path: Path) -> BinaryIO:
    """Create a file and its folder, with retries: another process may remove an empty folder, even a new one."""

    def attempt() -> BinaryIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")

    for _ in range(_FOLDER_RETRIES):
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            return attempt()
    return attempt()


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.parent.rmdir()
