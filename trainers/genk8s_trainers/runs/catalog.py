"""The checkpoints of a run: listing, committing, fencing off and pruning them."""

import collections
import dataclasses
import logging
import re

from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.manifest import CHECKPOINTS, Manifest, ShardFile, checkpoint_folder, checksum
from genk8s_trainers.runs.records import read_all
from genk8s_trainers.store import DamagedError, MissingKeyError, Store, StoreError

log = logging.getLogger(__name__)

_KEY = re.compile(r"\w+/(\d{10})-(\d{6})/([^/]+)")
_MANIFEST = "manifest.json"
_DAMAGE_NOTE = "damaged.json"
_TOMBSTONE = {"abandoned": True}


@dataclasses.dataclass
class Entry:
    """A checkpoint's folder. Without a manifest or a fault, it was never committed."""

    step: int
    attempt: int
    kind: str
    sizes: dict[str, int]
    manifest: Manifest | None = None
    damage: str | None = None

    @property
    def folder(self) -> str:
        return checkpoint_folder(self.step, self.attempt, self.kind)


class Catalog:
    def __init__(self, store: Store, kind: str = CHECKPOINTS) -> None:
        self._store, self._kind = store, kind
        self._manifests: dict[str, Manifest] = {}

    def entries(self) -> list[Entry]:
        """Newest first. An attempt's checkpoints outrank all earlier ones, as it began from the best of those."""
        folders: dict[tuple[int, int], dict[str, int]] = collections.defaultdict(dict)
        for key, size in self._store.sizes(f"{self._kind}/").items():
            if match := _KEY.fullmatch(key):
                folders[int(match[2]), int(match[1])][match[3]] = size
        found = [
            Entry(step, attempt, self._kind, folders[attempt, step]) for attempt, step in sorted(folders, reverse=True)
        ]
        return read_all(self._examined, found)

    def good(self) -> list[Manifest]:
        """The committed checkpoints with no known damage, newest first."""
        return [entry.manifest for entry in self.entries() if entry.manifest and not entry.damage]

    def read_shard(self, manifest: Manifest, file: ShardFile) -> bytes:
        key = manifest.folder + file.name
        try:
            # A second try tells damage in the store from damage on the way.
            for _ in range(2):
                if checksum(content := self._store.read(key)) == file.xxh3_128:
                    return content
        except MissingKeyError:
            raise DamagedError(f"{self._store.url}/{key} is missing.") from None
        raise DamagedError(f"{self._store.url}/{key} does not match its checksum.")

    def commit(self, manifest: Manifest) -> None:
        """Call this once all shards are stored. A successor has then either been seen here, or will see the folder."""
        Attempt(self._store, manifest.attempt).check_current()
        key = manifest.folder + _MANIFEST
        if self._store.create_json(key, manifest.to_json()):
            return
        # The successor may have pruned its tombstone since.
        if self._store.read_json(key) in (_TOMBSTONE, None):
            raise SupersededError(f"A later attempt has taken over {self._store.url}, so this one stops.")

    def fence(self, attempt: int) -> None:
        """Take the manifest's place in each unfinished checkpoint of earlier attempts, so that none commits later."""
        for entry in self.entries():
            if entry.attempt < attempt and _MANIFEST not in entry.sizes:
                self._store.create_json(entry.folder + _MANIFEST, _TOMBSTONE)

    def elect_rescuer(self, step: int, attempt: int, rank: int) -> bool:
        return self._store.create_json(checkpoint_folder(step, attempt) + "rescuer.json", {"rank": rank})

    def note_damage(self, manifest: Manifest, damage: str | None) -> None:
        """Record, or with None withdraw, what a reader found, so that `inspect` and pruning know it."""
        key = manifest.folder + _DAMAGE_NOTE
        try:
            if damage:
                self._store.write_json(key, {"damage": damage})
            else:
                self._store.delete([key])
        except StoreError as error:
            log.warning("%s", error)

    def prune(self, keep_last: int) -> None:
        """Keep milestones and the newest good checkpoints. What is newer than the newest good one is never touched."""
        good = 0
        for entry in self.entries():
            is_good = entry.manifest is not None and not entry.damage
            if entry.manifest and (entry.manifest.keep or good < keep_last):
                good += is_good
            elif good and not (entry.damage and good < keep_last):
                # The manifest goes first, so that a half-deleted checkpoint is not taken for a damaged one.
                names = sorted(entry.sizes, key=lambda name: name != _MANIFEST)
                self._store.delete(entry.folder + name for name in names)
                self._manifests.pop(entry.folder, None)

    def _examined(self, entry: Entry) -> Entry:
        if _MANIFEST not in entry.sizes:
            return entry
        where = f"{self._store.url}/{entry.folder}"
        try:
            if entry.folder not in self._manifests:
                stored = self._store.read_json(entry.folder + _MANIFEST)
                if stored is None or stored == _TOMBSTONE:
                    return entry
                self._manifests[entry.folder] = Manifest.from_json(stored, where + _MANIFEST)
            entry.manifest = self._manifests[entry.folder]
            if entry.manifest.folder != entry.folder:
                entry.manifest, entry.damage = None, f"{where} holds the manifest of another checkpoint."
            elif partial := [file.name for file in entry.manifest.files if entry.sizes.get(file.name) != file.bytes]:
                entry.damage = f"{where}{partial[0]} is missing or cut short."
            elif _DAMAGE_NOTE in entry.sizes:
                entry.damage = (self._store.read_json(entry.folder + _DAMAGE_NOTE) or {}).get("damage")
        except DamagedError as error:
            entry.damage = str(error)
        return entry
