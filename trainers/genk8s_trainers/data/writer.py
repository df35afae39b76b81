"""Turn one part of the items into shards."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import xxhash

from genk8s_trainers.data.files import BrokenItem
from genk8s_trainers.data.format import Codec, Fields, fields_of, store_shard
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Item, Preparer, Record
from genk8s_trainers.data.shuffling import Bundle, stage
from genk8s_trainers.errors import UserError
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import Store
from genk8s_trainers.utils.process import usable_cores

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

SHARD_BYTES = 64 * 2**20


class ShardWriter:
    """Encodes one split's records in batches, and stores a shard whenever enough have gathered."""

    def __init__(
        self,
        store: Store,
        preparer: Preparer,
        split: str,
        part: int,
        device: "torch.device",
        may_compress: bool,
        staging: str | None = None,
    ) -> None:
        """With a prefix for `staging`, the shards go there, to be shuffled."""
        self._store, self._preparer, self._split, self._part, self._device = store, preparer, split, part, device
        self._may_compress, self._staging = may_compress, staging
        self._waiting: list[tuple[Item, Record]] = []
        self._bundles: list[Bundle] = []
        self._size = 0
        self._item: Item | None = None
        self._fields: Fields = {}
        self._shards: list[dict[str, Any]] = []

    def add(self, item: Item, record: Record) -> None:
        self._waiting.append((item, record))
        if len(self._waiting) >= self._preparer.batch_size:
            self._encode()

    def finish(self) -> dict[str, Any]:
        """The split's entry in the part's receipt."""
        self._encode()
        self._flush()
        return {"fields": self._fields, "shards": self._shards}

    def _encode(self) -> None:
        waiting, self._waiting = self._waiting, []
        records = self._preparer.encode([record for _, record in waiting], self._split, self._device) if waiting else ()
        if len(records) != len(waiting):
            raise UserError(f"encode gave {len(records)} records for {len(waiting)}. Return one for each.")
        for (item, _), record in zip(waiting, records, strict=True):
            if not self._fields:
                self._fields = fields_of(record)
                self._codec = Codec(self._fields)
            check_same_fields(self._fields, fields_of(record))
            # Shuffling keeps an item's records together, so a staged shard must not end among them.
            if item is not self._item or not self._staging:
                if self._size >= SHARD_BYTES:
                    self._flush()
                self._bundles.append([])
            self._bundles[-1].append(content := self._codec.encode(record, self._may_compress))
            self._item, self._size = item, self._size + len(content)

    def _flush(self) -> None:
        name = f"{self._split}-{self._part:05}-{len(self._shards):03}"
        if self._bundles and self._staging:
            self._shards.append(stage(self._store, self._staging + name, self._bundles))
        elif self._bundles:
            records = [record for bundle in self._bundles for record in bundle]
            self._shards.append(dataclasses.asdict(store_shard(self._store, f"shards/{name}", records)))
        self._bundles, self._size = [], 0


def check_same_fields(first: Fields, other: Fields) -> None:
    if first != other:
        raise UserError(f"Records differ in their fields: {first} and {other}. Make the preparer give one layout.")


def loaded(preparer: Preparer, items: Sequence[Item]) -> Iterator[tuple[Item, list[Record] | BrokenItem]]:
    """Each item's records, in order. Only a few items are ahead at any time, which bounds the memory."""

    def load(item: Item) -> list[Record] | BrokenItem:
        try:
            return list(preparer.load(item))
        except BrokenItem as error:
            return BrokenItem(str(error))

    threads = 16 if any(file.remote for file in items[0].files) else min(usable_cores(), 16)
    ahead: collections.deque[tuple[Item, Future[list[Record] | BrokenItem]]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for position, item in enumerate(items):
            ahead.append((item, pool.submit(load, item)))
            while len(ahead) > (0 if position == len(items) - 1 else 4 * threads):
                oldest, result = ahead.popleft()
                yield oldest, result.result()


def split_of(item: Item, position: int, share: float) -> str:
    """Choose the split from a hash of the name, so that adding files moves no other sample between the splits."""
    draw = xxhash.xxh3_64_intdigest(f"{item.name}\0{position}".encode(errors="backslashreplace")) / 2**64
    return item.split or (HELD_OUT if draw < share else TRAIN)


def write_part(
    preparer: Preparer,
    items: Sequence[Item],
    writers: dict[str, ShardWriter],
    held_out: float,
    on_item: Callable[[list[dict[str, str]]], None],
) -> dict[str, Any]:
    """Store a part's shards and return its receipt. `on_item` gets the broken items so far, after each item."""
    broken = []
    for item, records in loaded(preparer, items):
        if isinstance(records, BrokenItem):
            log.warning("Skipping %r: %s", item.name, records)
            broken.append({"name": item.name, "reason": mask(str(records))})
        else:
            for position, record in enumerate(records):
                writers[split_of(item, position, held_out)].add(item, record)
        on_item(broken)
    return {"splits": {split: writer.finish() for split, writer in writers.items()}, "broken": broken}
