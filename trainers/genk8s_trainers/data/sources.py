"""A user's files as one sorted list, whether they are in a folder, an archive or a bucket."""

import collections
import functools
import hashlib
import itertools
import json
import logging
import os
import posixpath
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from genk8s_trainers.config import DataConfig
from genk8s_trainers.data import archives, outputs
from genk8s_trainers.data.files import BrokenItem, SourceFile, for_each, spread
from genk8s_trainers.data.names import is_description, normal_name, series_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS, nothing_at, split_url
from genk8s_trainers.store import MissingKeyError, Store, is_remote, open_store
from genk8s_trainers.store.ledger import LEDGER, RECORDS
from genk8s_trainers.utils.cache_dir import cache_folder
from genk8s_trainers.utils.formatting import counted, some_of

log = logging.getLogger(__name__)

MAX_FOLDER_DEPTH = 64
MAX_ARCHIVE_DEPTH = 2
QUICK_BYTES, _QUICK_SHARDS = 2**30, 2
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_Inode = tuple[int, int]
_Pick = Callable[[list[SourceFile]], list[SourceFile]]


class Source:
    def __init__(self, location: str, *more: str, settings: DataConfig | None = None, is_quick: bool = False) -> None:
        """With `is_quick`, only some shards of a large set are opened."""
        self.location, self.locations = location, (location, *more)
        self.settings = settings or DataConfig()
        self.classes: list[str] | None = None
        """For the summary, the names of the labels, once the files have been listed as one item an image."""
        self.has_own_split = False
        self.passed_over: list[str] = []
        self._is_quick = is_quick
        self._digest = hashlib.sha256()

    def __str__(self) -> str:
        return some_of(list(self.locations), 3)

    @property
    def identity(self) -> str:
        """A digest of the names, sizes and versions of the files that have been listed."""
        return self._digest.hexdigest()

    def read_as(self, *choices: object) -> None:
        """Add to the identity how the files are understood, so that no work is reused that took them otherwise."""
        self._digest.update(json.dumps(choices).encode())

    def pass_over(self, what: str, level: int = logging.WARNING) -> None:
        """Tell the user of something in the source that is not used."""
        if what not in self.passed_over:
            self.passed_over.append(what)
            log.log(level, "Passing over %s.", what)

    def files(self, suffixes: Collection[str], pick: _Pick | None = None) -> list[SourceFile]:
        """The files with these lower-case extensions, without the folders that all of them share.

        Archives count as folders, unless such files lie loose beside them, as they do after unpacking one.
        Where an extension says too little, `pick` chooses among all the files instead.
        What genk8s wrote is left out, unless the source is the folder of a draw and has nothing else to offer.
        Of several sources, each is a top folder.
        """
        pick = pick or (lambda files: [file for file in files if file.suffix in suffixes])
        wanted, others = [], collections.Counter[str]()
        for location, top in zip(self.locations, _top_folders(self.locations), strict=True):
            files, unused = self._files_at(location, suffixes, pick)
            _tidy_names(files, top)
            wanted += files
            others += unused
        if others:
            self.pass_over(f"{counted(others.total(), 'other file')} ({_kinds(others)})", logging.INFO)
        wanted.sort(key=lambda file: file.name)
        for file in wanted:
            self._digest.update(f"{file.name}\0{file.size}\0{file.version}\0".encode())
        return wanted

    def _files_at(
        self, location: str, suffixes: Collection[str], pick: _Pick
    ) -> tuple[list[SourceFile], collections.Counter[str]]:
        """The wanted files of one location, and the number of the others by extension."""
        listed = list(_list_bucket(location) if is_remote(location) else _list_path(location))
        found, draw = _users_files(listed, location)
        beside: list[SourceFile] = []
        for _ in range(MAX_ARCHIVE_DEPTH):
            if wanted := pick(found):
                break
            packed = [file for file in found if archives.stem(file.name) is not None]
            if members := _open_archives(self.some_shards(packed), pick, len(found) == 1):
                loose = [file for file in found if archives.stem(file.name) is None]
                beside += [file for file in loose if not is_description(file.name)]
                found = members + [file for file in loose if is_description(file.name)]
        wanted = wanted or pick(found) or pick(found := found + draw)
        picked = set(map(id, wanted))
        if draw and picked.isdisjoint(map(id, draw)):
            self.pass_over(f"{counted(len(draw), 'file')} that genk8s drew, as {LEDGER} says", logging.INFO)
        others = collections.Counter(file.suffix or "no extension" for file in found + beside if id(file) not in picked)
        if not wanted and not others and any(outputs.ledger_folder(file.name) for file in listed):
            raise UserError(
                f"{location} holds only samples that genk8s drew. "
                f"Give the folder of one draw, or remove each {LEDGER} to make them your own files."
            )
        if not wanted:
            raise UserError(
                f"{location} holds {f'only other files ({_kinds(others)})' if others else 'no files'}. "
                f"Give a source with {', '.join(sorted(suffixes))} files."
            )
        return wanted, others

    def some_shards(self, found: list[SourceFile]) -> list[SourceFile]:
        """All of these archives or Parquet files, or in a dry run of a large set a few of each series."""
        if not self._is_quick or sum(file.size for file in found) <= QUICK_BYTES:
            return found
        groups = collections.defaultdict(list)
        for file in sorted(found, key=lambda file: file.name):
            folder, stem = posixpath.split(archives.stem(file.name) or posixpath.splitext(file.name)[0])
            groups[folder, stem if (series := series_of(stem)) is None else series].append(file)
        some = [file for group in groups.values() for file in spread(group, _QUICK_SHARDS)]
        if len(some) < len(found):
            self.pass_over(f"{len(found) - len(some)} of the {len(found)} shards, in this dry run only")
        return some


def _kinds(counts: collections.Counter[str]) -> str:
    return some_of([f"{count} {suffix[:20]}" for suffix, count in counts.most_common()], 6)


def _top_folders(locations: Sequence[str]) -> list[str]:
    """A folder's name for each of several sources. Those of the same name are told apart as `parent\\name`."""
    if len(locations) == 1:
        return [""]
    urls = [open_store(each).url if is_remote(each) else os.path.abspath(open_store(each).url) for each in locations]  # noqa: PTH100 (a link keeps its name)
    for outer, inner in itertools.pairwise(sorted(f"{url.rstrip('/')}/" for url in urls)):
        if inner.startswith(outer):
            raise UserError(f"{inner[:-1]} would be read twice, as {outer[:-1]} is also a source. Leave one out.")
    paths = [(archives.stem(url) or url).split("/") for url in urls]
    for depth in range(1, max(map(len, paths)) + 1):
        if len(set(tops := ["\\".join(path[-depth:]) for path in paths])) == len(paths):
            return tops
    raise UserError("Two of the sources are a folder or an archive of the same name. Leave one out, or rename it.")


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


def _tidy_names(files: list[SourceFile], top: str) -> None:
    """Make names the same however the files were packed.

    The folders that all share make way for `top`. The last of them stays beside it, as it may be a class or a split.
    """
    for file in files:
        file.name = normal_name(file.name)
    shared = posixpath.commonprefix([file.name for file in files]).rfind("/") + 1
    top, last = normal_name(top), posixpath.basename(files[0].name[:shared].rstrip("/"))
    prefix = "".join(f"{part}/" for part in (top, last if last != top.rpartition("\\")[2] else "") if top and part)
    for file in files:
        file.name = prefix + file.name[shared:]


def _open_archives(files: list[SourceFile], pick: _Pick, is_alone: bool) -> list[SourceFile]:
    found = []
    for file, listed in zip(files, for_each(archives.members, files), strict=True):
        folder = archives.stem(file.name) or ""
        members, draw = _users_files([member for member in listed if not _is_stray(member.name)], file.name)
        members += draw if is_alone and not pick(members) else []
        # cats.zip often holds just cats/ and perhaps a README. That folder is not a second level.
        own = posixpath.basename(folder) + "/"
        telling = pick(members) or [member for member in members if archives.stem(member.name)] or members
        prefix = own if all(member.name.startswith(own) for member in telling) else ""
        for member in members:
            inner = member.name.removeprefix(prefix)
            member.name, member.within = f"{folder}/{inner}", inner.count("/") + 1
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
