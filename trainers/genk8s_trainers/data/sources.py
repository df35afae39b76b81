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

from genk8s_trainers.data import archives, outputs
from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS, nothing_at, split_url
from genk8s_trainers.store import MissingKeyError, Store, is_remote, open_store
from genk8s_trainers.store.ledger import LEDGER, RECORDS
from genk8s_trainers.utils.cache_dir import cache_folder
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

MAX_FOLDER_DEPTH = 64
MAX_ARCHIVE_DEPTH = 2
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_Inode = tuple[int, int]


class Source:
    def __init__(self, location: str) -> None:
        self.location = location
        self._digest = hashlib.sha256()

    @property
    def identity(self) -> str:
        """A digest of the names, sizes and versions of the files that have been listed."""
        return self._digest.hexdigest()

    def files(
        self, suffixes: Collection[str], pick: Callable[[list[SourceFile]], list[SourceFile]] | None = None
    ) -> list[SourceFile]:
        """The files with these lower-case extensions, without the folders that all of them share.

        Archives count as folders, unless such files lie loose beside them, as they do after unpacking one.
        Where an extension says too little, `pick` chooses among all the files instead.
        What genk8s wrote is left out, unless the source is the folder of a draw and has nothing else to offer.
        """
        pick = pick or (lambda files: [file for file in files if file.suffix in suffixes])
        listed = list(_list_bucket(self.location) if is_remote(self.location) else _list_path(self.location))
        found, draw = _users_files(listed, self.location)
        for _ in range(MAX_ARCHIVE_DEPTH):
            if not pick(found):
                found = _open_archives(found, pick) or found
        wanted = pick(found) or pick(found := found + draw)
        picked = set(map(id, wanted))
        if draw and picked.isdisjoint(map(id, draw)):
            log.info("Skipping %s that genk8s drew, as %s says.", counted(len(draw), "file"), LEDGER)
        others = collections.Counter(file.suffix or "no extension" for file in found if id(file) not in picked)
        kinds = ", ".join(f"{count} {suffix[:20]}" for suffix, count in others.most_common(4))
        if not wanted and not others and any(outputs.ledger_folder(file.name) for file in listed):
            raise UserError(
                f"{self.location} holds only samples that genk8s drew. "
                f"Give the folder of one draw, or remove each {LEDGER} to make them your own files."
            )
        if not wanted:
            raise UserError(
                f"{self.location} holds {f'only other files ({kinds})' if kinds else 'no files'}. "
                f"Give a source with {', '.join(sorted(suffixes))} files."
            )
        if others:
            log.info("Skipping other files: %s", kinds)
        _tidy_names(wanted)
        wanted.sort(key=lambda file: file.name)
        for file in wanted:
            self._digest.update(f"{file.name}\0{file.size}\0{file.version}\0".encode())
        return wanted


def _users_files(listed: list[SourceFile], location: str) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return two lists: the user's own files, and the samples that genk8s wrote into the source's top folder."""
    listed = outputs.without_outputs(listed)
    samples = outputs.samples_among(listed, location)
    files = [file for file in listed if outputs.ledger_folder(file.name) is None]
    # An archive of a draw usually holds the draw's folder, so the top is whatever all the files share.
    top = posixpath.commonprefix([file.name for file in listed]) if samples else ""
    draw = [file for file in files if file.name in samples and top.startswith(samples[file.name])]
    return [file for file in files if file.name not in samples], draw


def _is_stray(name: str) -> bool:
    """Whether a file is hidden or is system clutter. Ledgers are kept, as they tell which files are samples."""
    if (folder := outputs.ledger_folder(name)) is not None:
        name = folder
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
            members, draw = _users_files(members, file.name)
            members += draw if len(files) == 1 and not pick(members) else []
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
            cache = str(cache_folder(""))
            yield from _walk(str(root), "", (), _inode(cache) if os.access(cache, os.F_OK) else None)
        elif root.exists():
            yield _local_file(str(root), root.name)
        else:
            raise nothing_at(location)
    except OSError as error:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check the path and its rights.") from None


def _inode(path: str) -> _Inode:
    status = Path(path).stat()
    return status.st_dev, status.st_ino


def _walk(folder: str, prefix: str, above: tuple[_Inode, ...], cache: _Inode | None) -> Iterator[SourceFile]:
    if (inode := _inode(folder)) in above:
        return
    if len(above) > MAX_FOLDER_DEPTH:
        raise UserError(f"Folders are nested over {MAX_FOLDER_DEPTH} deep below {prefix[:100]}. Flatten them.")
    with os.scandir(folder) as scan:
        entries = {entry.name: entry for entry in scan}
    # Our own folders are not entered at all: they can be large, and change while they are listed.
    ours = set[str]()
    for mark in outputs.MARKS & entries.keys():
        ours |= outputs.entries_marked_by(_local_file(entries[mark].path, mark))
    is_cache = inode == cache
    if above and (is_cache or outputs.CACHE_TAG in entries):
        return
    if is_cache:
        ours |= outputs.CACHE_ENTRIES
    for name, entry in entries.items():
        if name in ours or _is_stray(name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{name}/", (*above, inode), cache)
        else:
            yield _local_file(entry.path, prefix + name)
    # Ledger records are listed last, so that they cover every sample that a running job wrote during the listing.
    if RECORDS.rstrip("/") in entries:
        records = (RECORDS + name for name in open_store(folder).children(RECORDS))
        yield from (_local_file(f"{folder}/{key}", prefix + key) for key in records if not _is_stray(key))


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
