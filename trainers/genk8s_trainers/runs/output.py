"""What a script has written to its output folder, as the run keeps it.

A version lists every file of the folder, and is written after their contents, so it is either whole or absent. Contents
are stored in parts that never change, which later versions share.
"""

import dataclasses
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from genk8s_trainers.store import DamagedError, MissingKeyError, Store
from genk8s_trainers.store.records import check_format, read_all

FORMAT_VERSION = 1
FOLDER = "script-output"
VERSIONS, PARTS = f"{FOLDER}/versions/", f"{FOLDER}/parts/"
PART_BYTES = 16 * 2**20

_VERSION_NAME = re.compile(r"\d{6,}-\d{9}\.json")
_PART_NAME = re.compile(r"\d+-\d+-\d+-[0-9a-f]{32}")


@dataclasses.dataclass(frozen=True)
class StoredFile:
    size: int
    modified: int
    """In nanoseconds. It is restored, because scripts find their newest checkpoint by it."""
    parts: tuple[str, ...] = ()
    """Each is named ATTEMPT-NODE-UPLOAD-DIGEST."""
    link: str | None = None
    """The target of a symbolic link, relative to the link's folder."""

    @property
    def content(self) -> tuple[str | None, ...]:
        """Equal for files that hold the same."""
        return (self.link, *map(digest_in, self.parts))


Files = dict[str, StoredFile]


@dataclasses.dataclass(frozen=True)
class Version:
    attempt: int = 0
    number: int = 0
    """Version 0 of an attempt is the one that it began with."""
    time: float = 0.0
    advanced_in: int = 0
    """The latest attempt that stored something new, other than logs."""
    files: Files = dataclasses.field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{VERSIONS}{self.attempt:06d}-{self.number:09d}.json"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_in(part: str) -> str:
    return part.rpartition("-")[2]


def read_parts(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while content := file.read(PART_BYTES):
            yield content


def files_from_json(stored: Mapping[str, Any]) -> Files:
    return {
        path: StoredFile(int(file["size"]), int(file["modified"]), tuple(file["parts"]), file["link"])
        for path, file in stored.items()
    }


def folders_of(path: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(path).parents[:-1]]


def stays_inside(path: str, link: str) -> bool:
    """Whether a link leads to a place in the folder. It must be normalised, so that no other link can divert it."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link))
    return link == posixpath.normpath(link) and target.partition("/")[0] not in ("", "..")


class Output:
    def __init__(self, store: Store) -> None:
        self.store = store

    def version_keys(self) -> list[str]:
        """The versions' keys, oldest first. Whatever a superseded attempt still writes ranks below its successor's."""
        return [VERSIONS + name for name in self.store.children(VERSIONS) if _VERSION_NAME.fullmatch(name)]

    def newest(self) -> Version | None:
        missing = None
        # A running job removes a version once it has stored the next.
        while (keys := self.version_keys()) and keys[-1] != missing:
            if version := self.read(missing := keys[-1]):
                return version
        return None

    def read(self, key: str) -> Version | None:
        if (stored := self.store.read_json(key)) is None:
            return None
        where = f"{self.store.url}/{key}"
        check_format(stored.get("format_version"), FORMAT_VERSION, where)
        try:
            files = files_from_json(stored["files"])
            if all(_is_valid(path, files) for path in files):
                return Version(stored["attempt"], stored["number"], stored["time"], stored["advanced_in"], files)
        except (KeyError, TypeError, ValueError, AttributeError):
            pass
        raise DamagedError(f"{where} is damaged: it does not list files within one folder. Put the file back.")

    def write(self, version: Version) -> None:
        stored = {"format_version": FORMAT_VERSION} | dataclasses.asdict(version)
        self.store.write(version.key, json.dumps(stored).encode())

    def download(self, files: Files, folder: Path, present: Collection[str] = ()) -> None:
        """Put the files into `folder`, except those that are `present`. None appears before all have arrived."""
        wanted = [path for path in files if path not in present]
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".genk8s-", dir=folder) as scratch:
            staged = {path: Path(scratch, str(number)) for number, path in enumerate(wanted)}
            for path in wanted:
                staged[path].symlink_to(link) if (link := files[path].link) else staged[path].touch()
            pieces = [(staged[path], *numbered) for path in wanted for numbered in enumerate(files[path].parts)]
            read_all(lambda piece: self._fetch(*piece), pieces)
            for path in wanted:
                os.utime(staged[path], ns=(files[path].modified,) * 2, follow_symlinks=False)
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                staged[path].replace(folder / path)
        oldest_first = sorted(files, key=lambda path: files[path].modified)
        for name, newest in {name: path for path in oldest_first for name in folders_of(path)}.items():
            os.utime(folder / name, ns=(files[newest].modified,) * 2)

    def _fetch(self, path: Path, number: int, part: str) -> None:
        try:
            content = self.store.read(PARTS + part)
        except MissingKeyError:
            content = b""
        if digest_of(content) != digest_in(part):
            raise DamagedError(f"{self.store.url}/{PARTS}{part} is missing or damaged. Put the file back.")
        with path.open("r+b") as file:
            file.seek(number * PART_BYTES)
            file.write(content)


def _is_valid(path: str, files: Files) -> bool:
    file = files[path]
    return (
        not {"", ".", ".."} & set(path.split("/"))
        and not any(folder in files for folder in folders_of(path))
        and all(map(_PART_NAME.fullmatch, file.parts))
        and (file.link is None or (not file.parts and stays_inside(path, file.link)))
    )
