"""A user's files as one sorted list, whether they are in a folder, an archive or a bucket."""

import collections
import functools
import hashlib
import logging
import os
import posixpath
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from genk8s_trainers.data import archives
from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS, nothing_at, split_url
from genk8s_trainers.store import MissingKeyError, Store, is_remote, open_store

log = logging.getLogger(__name__)

MAX_FOLDER_DEPTH = 64
MAX_ARCHIVE_DEPTH = 2
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


class Source:
    def __init__(self, location: str) -> None:
        self.location = location
        self._digest = hashlib.sha256()

    @property
    def identity(self) -> str:
        """Changes with any file that has been listed."""
        return self._digest.hexdigest()

    def files(
        self, suffixes: Collection[str], pick: Callable[[list[SourceFile]], list[SourceFile]] | None = None
    ) -> list[SourceFile]:
        """The files with these lower-case extensions, without the folders that all of them share.

        Archives count as folders, unless such files lie loose beside them, as they do after unpacking one.
        Where an extension says too little, `pick` chooses among all the files instead.
        """
        pick = pick or (lambda files: [file for file in files if file.suffix in suffixes])
        found = list(_list_bucket(self.location) if is_remote(self.location) else _list_path(self.location))
        for _ in range(MAX_ARCHIVE_DEPTH):
            if not pick(found):
                found = _open_archives(found, pick) or found
        wanted = pick(found)
        picked = set(map(id, wanted))
        others = collections.Counter(file.suffix or "no extension" for file in found if id(file) not in picked)
        kinds = ", ".join(f"{count} {suffix[:20]}" for suffix, count in others.most_common(4))
        if not wanted:
            raise UserError(
                f"{self.location} holds {f'only other files ({kinds})' if kinds else 'no files'}. "
                f"Give a source with {', '.join(sorted(suffixes))} files."
            )
        if others:
            log.info("Passing over other files: %s", kinds)
        _tidy_names(wanted)
        wanted.sort(key=lambda file: file.name)
        for file in wanted:
            self._digest.update(f"{file.name}\0{file.size}\0{file.version}\0".encode())
        return wanted


def _is_stray(name: str) -> bool:
    return any(part.startswith(".") or part.lower() in _STRAYS for part in name.split("/"))


def _tidy_names(files: list[SourceFile]) -> None:
    """Make names the same however the files were packed: macOS, for one, stores accents apart from their letters."""
    for file in files:
        file.name = unicodedata.normalize("NFC", file.name.encode(errors="backslashreplace").decode())
    shared = posixpath.commonprefix([file.name for file in files]).rfind("/") + 1
    for file in files:
        file.name = file.name[shared:]


def _open_archives(files: list[SourceFile], pick: Callable[[list[SourceFile]], list[SourceFile]]) -> list[SourceFile]:
    found = []
    for file in files:
        if (folder := archives.stem(file.name)) is not None:
            members = [member for member in archives.members(file) if not _is_stray(member.name)]
            # cats.zip often holds just cats/ and perhaps a README. That folder is not a second level.
            own = posixpath.basename(folder) + "/"
            telling = pick(members) or [member for member in members if archives.stem(member.name)] or members
            prefix = own if all(member.name.startswith(own) for member in telling) else ""
            for member in members:
                member.name = f"{folder}/{member.name.removeprefix(prefix)}"
            found += members
    return found


def _list_bucket(url: str) -> Iterator[SourceFile]:
    store, name = split_url(url, RETRY_SECONDS)
    listing = store.listing(name)
    if not listing:
        raise nothing_at(url)
    for key, (size, version) in listing.items():
        below = key if key == name else key.removeprefix(f"{name}/")
        if key == name or not _is_stray(below):
            yield SourceFile(below, size, version, functools.partial(_read_object, store, key), remote=True)


def _read_object(store: Store, key: str, start: int, length: int) -> bytes:
    try:
        return store.read_range(key, start, length) if length else b""
    except MissingKeyError:
        raise BrokenItem("it was removed") from None


def _list_path(location: str) -> Iterator[SourceFile]:
    root = Path(open_store(location).url)
    try:
        if root.is_dir():
            yield from _walk(str(root), "", ())
        elif root.exists():
            yield _local_file(str(root), root.name)
        else:
            raise nothing_at(location)
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check the path and its rights.") from None


def _walk(folder: str, prefix: str, above: tuple[tuple[int, int], ...]) -> Iterator[SourceFile]:
    status = Path(folder).stat()
    if (status.st_dev, status.st_ino) in above:
        return
    if len(above) > MAX_FOLDER_DEPTH:
        raise UserError(f"Folders are nested over {MAX_FOLDER_DEPTH} deep below {prefix[:100]}. Flatten them.")
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_stray(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, (status.st_dev, status.st_ino)))
            else:
                yield _local_file(entry.path, prefix + entry.name)


def _local_file(path: str, name: str) -> SourceFile:
    reader = functools.partial(_read_file, path)
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
    except OSError:
        return SourceFile(name, 0, "", reader)
    return SourceFile(name, status.st_size, str(status.st_mtime_ns), reader)


def _read_file(path: str, start: int, length: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise BrokenItem("it is not a plain file")
            return os.pread(descriptor, length, start)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, PermissionError) as error:
        raise BrokenItem(f"it cannot be opened ({error.strerror})") from None
