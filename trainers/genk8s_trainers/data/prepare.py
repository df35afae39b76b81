"""Prepare a source. Any number of processes may do so at once, and any of them may be killed and started again."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from genk8s_trainers.config import DataConfig
from genk8s_trainers.data import shuffling, writer
from genk8s_trainers.data.format import FORMAT, MANIFEST, DamagedDataError, digest_of, fingerprint_of, read_manifest
from genk8s_trainers.data.images.value_range import ValueRange
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Item, Preparer
from genk8s_trainers.data.sources import Source
from genk8s_trainers.data.writer import ShardWriter, check_same_fields, write_part
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import code_bundle
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import DamagedError, Store, open_store
from genk8s_trainers.store.work_queue import share_out
from genk8s_trainers.utils.progress import LoggedProgress, Progress

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

MARK = "genk8s-prepare.json"
BROKEN = "broken.json"
MIN_PART_ITEMS, MAX_PART_ITEMS, PARTS = 1024, 16384, 64
# These match the files that an abandoned preparation leaves. Anything else in those folders is the user's.
_SHARD = re.compile(rf"shards/({TRAIN}|{HELD_OUT})-\d{{5,}}-\d{{3,}}-[0-9a-f]{{12}}\.bin")
_STAGED = re.compile(rf"work/[0-9a-f]{{16}}/staged/{TRAIN}-\d{{5,}}-\d{{3,}}-[0-9a-f]{{12}}\.bin")
_WORK = re.compile(r"work/[0-9a-f]{16}/(shuffle/)?(claims|done)/\d{5,}(\.after-[0-9a-f]*)?")


class Preparation:
    def __init__(self, preparer: Preparer, source: Source | str, settings: DataConfig) -> None:
        """List the source's items and divide them into parts. Nothing is written yet."""
        source = Source(source, settings=settings) if isinstance(source, str) else source
        self._preparer, self._settings, self._location = preparer, settings, str(source)
        preparer.value_range = ValueRange(settings.value_range)
        self._items = preparer.items(source)
        preparer.value_range.files = (file for item in self._items for file in item.files)
        if not self._items:
            raise UserError(f"There is nothing to prepare in {source}. Check the path.")
        self._items = sorted(self._items, key=lambda item: item.bundle)
        self._part_items = min(max(-(-len(self._items) // PARTS), MIN_PART_ITEMS), MAX_PART_ITEMS)
        self._parts = range(-(-len(self._items) // self._part_items))
        self._receipts: dict[int, dict[str, Any]] = {}
        self._broken: list[dict[str, str]] = []
        self._done = 0
        self._is_shuffled = settings.shuffle and len(self._items) >= shuffling.MIN_ITEMS
        recipe = [1, preparer.kind, self._recipe, settings.held_out, len(self._items), self._part_items]
        # Data that are neither shuffled nor compressed are those of format 1, and have the identity that it gave them.
        self._plain_identity = digest_of([*recipe, source.identity])
        forms = [self._is_shuffled, settings.compress]
        self.identity = digest_of([self._plain_identity, *forms]) if any(forms) else self._plain_identity
        """A digest of the source and the settings. Two preparations share work only if theirs are equal."""

    def run(self, out: str, device: "torch.device", progress: Progress | None = None) -> dict[str, Any]:
        """Prepare the parts that no other process has claimed, wait for the rest, and return the manifest."""
        store = open_store(out, RETRY_SECONDS)
        if (manifest := read_manifest(store)) is None:
            _mark_place(store)
            progress = progress or LoggedProgress("Prepared", "items")

            def write(part: int) -> bytes:
                return json.dumps(self._write(store, part, device, progress)).encode()

            for part, receipt in share_out(store, self._work, len(self._parts), write):
                self._receipts[part] = json.loads(receipt)
                self._broken += self._receipts[part]["broken"]
                self._done += min(self._part_items, len(self._items) - part * self._part_items)
                self._check_broken([])
                progress(self._done, len(self._items))
            try:
                manifest = self._commit(store)
            except DamagedDataError:
                # Another process may have finished, and removed the staged shards that this one was still reading.
                if (manifest := read_manifest(store)) is None:
                    raise
        if manifest.get("source") != (self._plain_identity if manifest["format"] == 1 else self.identity):
            raise UserError(
                f"{store.url} was prepared from other files or with other settings. Remove it, or give another --out."
            )
        if self._is_shuffled:
            store.delete(list(filter(_STAGED.fullmatch, store.sizes("work/"))))
        return manifest

    @property
    def items(self) -> Sequence[Item]:
        return self._items

    @property
    def _recipe(self) -> dict[str, Any]:
        given = self._settings.value_range
        return {**self._preparer.recipe(), **({"value_range": given} if given else {})}

    @property
    def _work(self) -> str:
        """The work queue's prefix.

        It depends on the identity, so a job on a corrected source ignores the earlier claims.
        """
        return f"work/{self.identity[:16]}/"

    def _write(self, store: Store, part: int, device: "torch.device", progress: Progress) -> dict[str, Any]:
        import torch

        done = self._done

        def on_item(broken: list[dict[str, str]]) -> None:
            nonlocal done
            done += 1
            self._check_broken(broken)
            progress(done, len(self._items))

        items = self._items[part * self._part_items : (part + 1) * self._part_items]
        staging = {TRAIN: f"{self._work}staged/" if self._is_shuffled else None, HELD_OUT: None}
        writers = {
            split: ShardWriter(store, self._preparer, split, part, device, self._settings.compress, prefix)
            for split, prefix in staging.items()
        }
        # Only some ranks may get parts to prepare, so the random generators are restored to keep all ranks alike.
        with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            return write_part(self._preparer, items, writers, self._settings.held_out, on_item)

    def _check_broken(self, more: list[dict[str, str]]) -> None:
        count, total = len(self._broken) + len(more), len(self._items)
        if count > max(self._settings.max_broken * total, 1 if self._settings.max_broken else 0) or count == total:
            first = (self._broken or more)[0]
            raise UserError(
                f"At least {count} of the {total} items in {self._location} are broken, such as {first['name']!r}: "
                f"{first['reason']}. Fix or remove them, or raise data.max_broken={self._settings.max_broken:g}."
            )

    def _commit(self, store: Store) -> dict[str, Any]:
        receipts = [self._receipts[part] for part in self._parts]
        splits = {split: _joined([receipt["splits"][split] for receipt in receipts]) for split in (TRAIN, HELD_OUT)}
        if not splits[TRAIN]["count"]:
            raise UserError(f"No sample of {self._location} is left to train on. Add some, or set data.held_out=0.")
        if self._is_shuffled:
            splits[TRAIN] = self._shuffled(store, splits[TRAIN])
        kind, info = self._preparer.kind, self._preparer.info()
        manifest = {
            "format": FORMAT,
            "kind": kind,
            "fingerprint": fingerprint_of(kind, info, splits),
            "source": self.identity,
            "recipe": self._recipe,
            "info": dict(info),
            "broken": len(self._broken),
            "splits": splits,
        }
        if self._broken:
            _write_broken(store, [item for receipt in receipts for item in receipt["broken"]])
        if not store.create_json(MANIFEST, manifest):
            return read_manifest(store) or manifest
        used = {shard["key"] for split in splits.values() for shard in split["shards"]}
        store.delete([key for key in store.sizes("shards/") if _SHARD.fullmatch(key) and key not in used])
        abandoned = (key for key in store.sizes("work/") if not key.startswith(self._work))
        store.delete([key for key in abandoned if _WORK.fullmatch(key) or _STAGED.fullmatch(key)])
        return manifest

    def _shuffled(self, store: Store, staged: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the staged shards into the final ones, together with the other processes."""
        shuffle, progress = (
            shuffling.Shuffle(store, staged["shards"], writer.SHARD_BYTES),
            LoggedProgress("Shuffled", "shards"),
        )

        def write(part: int) -> bytes:
            shard = shuffle.write(part)
            return json.dumps([dataclasses.asdict(shard)] if shard else []).encode()

        log.info("Shuffling the training samples.")
        written = {}
        for part, receipt in share_out(store, f"{self._work}shuffle/", len(shuffle), write):
            written[part] = {"fields": staged["fields"], "shards": json.loads(receipt)}
            progress(len(written), len(shuffle))
        items = sum(shard["items"] for shard in staged["shards"])
        return _joined([written[part] for part in sorted(written)]) | {"shuffled_items": items}


def _mark_place(store: Store) -> None:
    names = [name for name in store.children() if not name.startswith(".") and name != code_bundle.FOLDER]
    if names and store.read_json(MARK) is None:
        raise UserError(f"{store.url} already holds other files. Give --out a new or empty place.")
    store.create_json(MARK, {"format": FORMAT})


def _write_broken(store: Store, items: list[dict[str, str]]) -> None:
    try:
        is_ours = (earlier := store.read_json(BROKEN)) is None or set(earlier) == {"broken"}
    except DamagedError:
        is_ours = False
    if not is_ours:
        raise UserError(f"{store.url}/{BROKEN} was not written by genk8s. Move it away, and run the command again.")
    store.write_json(BROKEN, {"broken": items})


def _joined(pieces: list[Mapping[str, Any]]) -> dict[str, Any]:
    pieces = [piece for piece in pieces if piece["shards"]]
    for piece in pieces:
        check_same_fields(pieces[0]["fields"], piece["fields"])
    shards = [shard for piece in pieces for shard in piece["shards"]]
    return {
        "count": sum(shard["count"] for shard in shards),
        "fields": pieces[0]["fields"] if pieces else {},
        "shards": shards,
    }
