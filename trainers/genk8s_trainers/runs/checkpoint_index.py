"""The checkpoints of a run: listing, committing, fencing off, holding and pruning them."""

import collections
import contextlib
import dataclasses
import hashlib
import logging
import re
import time
import uuid
from collections.abc import Iterator

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.manifest import CHECKPOINTS, Manifest, ShardFile, checkpoint_folder, checksum
from genk8s_trainers.runs.record_cache import NEWEST_LEFT_OUT, RecordCache
from genk8s_trainers.runs.retention import surplus
from genk8s_trainers.store import DamagedError, MissingKeyError, Store, StoreError, open_store
from genk8s_trainers.store.records import from_fields, read_all

log = logging.getLogger(__name__)

SAVED_MARKER = "saved.json"
"""Written with a run's first checkpoint, so that a run that has lost its checkpoints is not taken for a new one."""
COMMAND_HOLD_SECONDS, JOB_HOLD_SECONDS = 6 * 3600, 7 * 86400
"""A hold ends by itself after this long, in case its reader was killed."""

_FOR_GOOD = 10**10 - 1
_MANIFEST = "manifest.json"
_DAMAGE_NOTE = "damaged.json"
_HOLD = re.compile(r"hold-(\w+)-(\d+)")
# Files of any other name are the user's, and are neither listed nor deleted.
CHECKPOINT_KEY = re.compile(
    r"(?:checkpoints|snapshots)/(\d{10})-(\d{6})/((?:rescue-)?(?:model|optimizer|ema|derived|engine)-\d{5}\.safetensors"
    r"|(?:manifest|damaged|rescuer|best-\d{6})\.json|hold-\w+-\d+)"
)
_MARK = re.compile(r"best-(\d{6})\.json")
_TOMBSTONE = {"abandoned": True}


def mark_name(series: int) -> str:
    return f"best-{series:06d}.json"


@dataclasses.dataclass(frozen=True)
class Info:
    """The fields of a manifest that listing and pruning need."""

    bytes: int
    time: float
    weights_sha256: str
    keep: bool
    is_first: bool
    trouble_from: int | None


@dataclasses.dataclass
class Entry:
    """A checkpoint's folder. With neither `info` nor `damage`, it was never committed."""

    step: int
    attempt: int
    kind: str
    sizes: dict[str, int]
    holds: list[str]
    info: Info | None = None
    damage: str | None = None

    @property
    def folder(self) -> str:
        return checkpoint_folder(self.step, self.attempt, self.kind)

    @property
    def rank(self) -> tuple[int, int]:
        """An attempt's checkpoints outrank all earlier ones, because it began from the best of those."""
        return self.attempt, self.step

    @property
    def is_good(self) -> bool:
        return self.info is not None and not self.damage

    @property
    def best_in(self) -> list[int]:
        """The series of scores in which it was the best when it was evaluated."""
        return [int(match[1]) for match in map(_MARK.fullmatch, self.sizes) if match]

    @property
    def is_held(self) -> bool:
        return any(int(name.rpartition("-")[2]) > time.time() for name in self.holds)


class CheckpointIndex:
    def __init__(self, store: Store, kind: str = CHECKPOINTS) -> None:
        self._store, self._kind = store, kind
        self._index = RecordCache(store, kind)
        self._manifests: dict[str, Manifest] = {}
        self._has_marked = kind != CHECKPOINTS

    def folders(self, prefix: str | None = None) -> list[Entry]:
        """Newest first, from one listing and with nothing read."""
        found: dict[tuple[int, int], dict[str, int]] = collections.defaultdict(dict)
        for key, size in self._store.sizes(prefix or f"{self._kind}/").items():
            if match := CHECKPOINT_KEY.fullmatch(key):
                found[int(match[2]), int(match[1])][match[3]] = size
        entries = []
        for (attempt, step), sizes in sorted(found.items(), reverse=True):
            holds = [name for name in sizes if _HOLD.fullmatch(name)]
            files = {name: size for name, size in sizes.items() if name not in holds}
            entries.append(Entry(step, attempt, self._kind, files, holds))
        return entries

    def entries(self) -> list[Entry]:
        """Newest first, each with what its manifest says."""
        entries = self.folders()
        settled = entries[NEWEST_LEFT_OUT:]
        for entry in settled:
            indexed = self._index.records.get(entry.folder)
            # Files that have changed in number or size since are examined again.
            if indexed and indexed["files"] == _totals(entry):
                entry.info = from_fields(Info, indexed)
        read_all(self._examine, [entry for entry in entries if entry.info is None])
        if settled:
            good = (entry for entry in settled if entry.is_good)
            self._index.update({entry.folder: vars(entry.info) | {"files": _totals(entry)} for entry in good})
        return entries

    def glance(self) -> list[Entry]:
        """Like `entries`, but it reads only as far as the newest good checkpoint and the best one."""
        entries = self.folders()
        marked = sorted((entry for entry in entries if entry.best_in), key=lambda entry: -max(entry.best_in))
        for candidates in (entries, marked):
            for entry in candidates:
                self._examine(entry)
                if entry.is_good:
                    break
        return entries

    def manifest(self, entry: Entry) -> Manifest:
        if (manifest := self._read_manifest(entry)) is None:
            raise DamagedError(f"{self._store.url}/{entry.folder}{_MANIFEST} is missing.")
        return manifest

    def newest(self) -> Manifest | None:
        """The manifest of the checkpoint that a resume begins from. If none is good, the newest that can be read."""
        entries = sorted((entry for entry in self.entries() if entry.info), key=lambda entry: not entry.is_good)
        return self.manifest(entries[0]) if entries else None

    def good(self) -> list[Manifest]:
        """The committed checkpoints with no known damage, newest first. This reads every manifest."""
        return read_all(self.manifest, [entry for entry in self.entries() if entry.is_good])

    def has(self, manifest: Manifest) -> bool:
        return any(_MANIFEST in entry.sizes for entry in self.folders(manifest.folder))

    def read_shard(self, manifest: Manifest, file: ShardFile) -> bytes:
        key = manifest.folder + file.name
        try:
            # Read twice, because the bytes may have been damaged on the way and not in the store.
            for _ in range(2):
                if checksum(content := self._store.read(key)) == file.xxh3_128:
                    return content
        except MissingKeyError:
            raise DamagedError(f"{self._store.url}/{key} is missing.") from None
        raise DamagedError(f"{self._store.url}/{key} does not match its checksum.")

    def commit(self, manifest: Manifest) -> None:
        """Write the manifest, once all shards are stored.

        A later attempt cannot be missed. Either its claim is seen here, or it sees this folder and puts a tombstone in
        the manifest's place.
        """
        Attempt(self._store, manifest.attempt).check_current()
        key = manifest.folder + _MANIFEST
        # The name was taken. That is a later attempt's tombstone, which it may have pruned since, or else an earlier
        # save of this step.
        if not self._store.create_json(key, manifest.to_json()) and self._store.read_json(key) in (_TOMBSTONE, None):
            raise SupersededError(f"A later attempt has taken over {self._store.url}, so this one stops.")
        if not self._has_marked:
            # The checkpoint stands either way, and the next one tries again.
            with contextlib.suppress(StoreError):
                self._store.create_json(SAVED_MARKER, {"has_saved": True})
                self._has_marked = True

    def fence(self, attempt: int) -> None:
        """Take the manifest's place in each unfinished checkpoint of earlier attempts, so that none commits later."""
        for entry in self.folders():
            if entry.attempt < attempt and _MANIFEST not in entry.sizes:
                self._store.create_json(entry.folder + _MANIFEST, _TOMBSTONE)

    def elect_emergency_saver(self, step: int, attempt: int, rank: int) -> bool:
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

    def hold(self, manifest: Manifest, holder: str, seconds: float = JOB_HOLD_SECONDS) -> str:
        """Keep pruning from removing this checkpoint, if this reader may write to the run. Returns the hold's key."""
        key = f"{manifest.folder}hold-{_token(holder)}-{int(min(time.time() + seconds, _FOR_GOOD))}"
        with contextlib.suppress(Genk8sError):
            open_store(self._store.url, retry_seconds=0).write(key, b"")
        return key

    def release(self, holder: str) -> None:
        with contextlib.suppress(Genk8sError):
            own = f"hold-{_token(holder)}-"
            self._store.delete(e.folder + name for e in self.folders() for name in e.holds if name.startswith(own))

    @contextlib.contextmanager
    def holding(self, manifest: Manifest) -> Iterator[None]:
        """Hold a checkpoint while this process reads it."""
        key = self.hold(manifest, uuid.uuid4().hex, COMMAND_HOLD_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(Genk8sError):
                open_store(self._store.url, retry_seconds=0).delete([key])

    def prune(self, keep_last: int, keep_trail: bool = False) -> None:
        for entry in surplus(self.entries(), keep_last, keep_trail):
            # List the folder again, because a reader may have placed a hold while the others were being deleted.
            for fresh in self.folders(entry.folder):
                if not fresh.is_held:
                    # The manifest goes first, so that a half-deleted checkpoint is not taken for a damaged one.
                    names = sorted([*fresh.sizes, *fresh.holds], key=lambda name: name != _MANIFEST)
                    self._store.delete(entry.folder + name for name in names)
                    self._manifests.pop(entry.folder, None)

    def _read_manifest(self, entry: Entry) -> Manifest | None:
        if entry.folder not in self._manifests:
            where = f"{self._store.url}/{entry.folder}"
            stored = self._store.read_json(entry.folder + _MANIFEST)
            if stored is None or stored == _TOMBSTONE:
                return None
            manifest = Manifest.from_json(stored, where + _MANIFEST)
            if manifest.folder != entry.folder:
                raise DamagedError(f"{where} holds the manifest of another checkpoint.")
            self._manifests[entry.folder] = manifest
        return self._manifests[entry.folder]

    def _examine(self, entry: Entry) -> None:
        try:
            if _MANIFEST not in entry.sizes or (manifest := self._read_manifest(entry)) is None:
                return
            entry.info = Info(**{field.name: getattr(manifest, field.name) for field in dataclasses.fields(Info)})
            if partial := [file.name for file in manifest.files if entry.sizes.get(file.name) != file.bytes]:
                entry.damage = f"{self._store.url}/{entry.folder}{partial[0]} is missing or cut short."
            elif _DAMAGE_NOTE in entry.sizes:
                entry.damage = (self._store.read_json(entry.folder + _DAMAGE_NOTE) or {}).get("damage")
        except DamagedError as error:
            entry.damage = str(error)


def _totals(entry: Entry) -> list[int]:
    return [len(entry.sizes), sum(entry.sizes.values())]


def _token(holder: str) -> str:
    return hashlib.sha256(holder.encode()).hexdigest()[:16]
