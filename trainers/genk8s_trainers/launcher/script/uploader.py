"""Storing what one node has changed in its output folder since the attempt began."""

import dataclasses
import json
import threading
from typing import Any

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.launcher.script.folder import OutputFolder
from genk8s_trainers.launcher.script.watcher import Look, Stamp
from genk8s_trainers.runs.output import (
    FOLDER,
    PART_BYTES,
    PARTS,
    Files,
    StoredFile,
    Version,
    digest_in,
    digest_of,
    files_from_json,
    read_parts,
)
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import read_all

NODES = f"{FOLDER}/nodes/"
_BUFFER_BYTES = 128 * 2**20


@dataclasses.dataclass(frozen=True)
class Changes:
    """How a node's folder differs from the version that its attempt began with."""

    written: Files = dataclasses.field(default_factory=dict)
    removed: list[str] = dataclasses.field(default_factory=list)
    emptied: dict[str, int] = dataclasses.field(default_factory=dict)
    """As in `Look`."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Changes":
        return cls(files_from_json(stored["written"]), stored["removed"], stored["emptied"])


def changes_key(attempt: int, node: int, upload: int) -> str:
    return f"{NODES}{attempt}-{node}-{upload}-changes.json"


class Uploader:
    """An upload refers only to parts of the attempt's first version, of the upload before it, and of its own.

    So a part that one upload no longer needs is never needed again, and the first node may delete it.
    """

    def __init__(self, store: Store, folder: OutputFolder, base: Version, node: int, given_up: threading.Event) -> None:
        self.number = 0
        """Of the latest upload. Upload 0 is the folder as it was restored."""
        self._store, self._folder, self._base, self._node, self._given_up = store, folder, base, node, given_up
        self._changes, self._is_listed = Changes(), True
        self._parts = _by_digest(base.files)
        self._waiting: dict[str, bytes] = {}

    def differences(self, look: Look) -> set[str]:
        known = self._folder.known
        changed = {path for path, stamp in look.stamps.items() if path not in known or known[path][0] != stamp}
        return (changed | (known.keys() - look.stamps.keys())) - look.unfinished

    def upload(self, look: Look) -> bool:
        """Store the folder as it was at `look`. False if the script has changed a file of that save meanwhile."""
        self._list()
        known, changed = dict(self._folder.known), self.differences(look)
        if not changed and look.emptied == self._changes.emptied:
            return True
        self._waiting = {}
        # Small files come first, as they are the likeliest to be written again while the large ones are sent.
        for path in sorted(changed, key=lambda path: look.stamps[path].size if path in look.stamps else 0):
            if path not in look.stamps:
                del known[path]
            elif file := self._read(path, look.stamps[path]):
                known[path] = look.stamps[path], file
            elif path not in look.incidental or self._given_up.is_set():
                return False
        self._send()
        files = {path: file for path, (_, file) in known.items()}
        self._changes = Changes(
            written={path: file for path, file in files.items() if file != self._base.files.get(path)},
            removed=sorted(self._base.files.keys() - files.keys()),
            emptied=look.emptied,
        )
        self._folder.known, self._parts = known, _by_digest(self._base.files) | _by_digest(files)
        self.number, self._is_listed = self.number + 1, False
        self._list()
        return True

    def _list(self) -> None:
        if not self._is_listed:
            key = changes_key(self._base.attempt, self._node, self.number)
            self._store.write(key, json.dumps(dataclasses.asdict(self._changes)).encode())
            self._is_listed = True

    def _read(self, path: str, stamp: Stamp) -> StoredFile | None:
        parts = []
        try:
            for content in () if stamp.link else read_parts(self._folder.path / path):
                if self._given_up.is_set() or self._folder.stamp(path) != stamp:
                    return None
                parts.append(self._add(content))
        except OSError as error:
            if self._folder.stamp(path) == stamp:
                raise Genk8sError(f"Cannot read {self._folder.path / path}: {error.strerror}.") from None
            return None
        # A file that was emptied just now ends early.
        if len(parts) != -(-stamp.size // PART_BYTES):
            return None
        return StoredFile(stamp.size, stamp.modified, tuple(parts), stamp.link)

    def _add(self, content: bytes) -> str:
        if part := self._parts.get(digest := digest_of(content)):
            return part
        part = f"{self._base.attempt}-{self._node}-{self.number + 1}-{digest}"
        self._waiting[part] = content
        if sum(map(len, self._waiting.values())) >= _BUFFER_BYTES:
            self._send()
        return part

    def _send(self) -> None:
        read_all(lambda part: self._store.write(PARTS + part, self._waiting[part]), self._waiting)
        self._parts |= {digest_in(part): part for part in self._waiting}
        self._waiting = {}


def _by_digest(files: Files) -> dict[str, str]:
    return {digest_in(part): part for file in files.values() for part in file.parts}
