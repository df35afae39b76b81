"""Turn one part of the items into shards."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from genk8s_trainers.data.files import BrokenItem
from genk8s_trainers.data.format import OFFSET, Codec, DataShard, Fields, fields_of
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Item, Preparer, Record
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

    def __init__(self, store: Store, preparer: Preparer, split: str, part: int, device: "torch.device") -> None:
        self._store, self._preparer, self._split, self._part, self._device = store, preparer, split, part, device
        self._waiting: list[Record] = []
        self._content, self._offsets = bytearray(), [0]
        self._fields: Fields = {}
        self._shards: list[DataShard] = []

    def add(self, record: Record) -> None:
        self._waiting.append(record)
        if len(self._waiting) >= self._preparer.batch_size:
            self._encode()

    def finish(self) -> dict[str, Any]:
        """The split's entry in the part's receipt."""
        self._encode()
        self._flush()
        return {"fields": self._fields, "shards": [dataclasses.asdict(shard) for shard in self._shards]}

    def _encode(self) -> None:
        waiting, self._waiting = self._waiting, []
        for record in self._preparer.encode(waiting, self._split, self._device) if waiting else ():
            if not self._fields:
                self._fields = fields_of(record)
                self._codec = Codec(self._fields)
            check_same_fields(self._fields, fields_of(record))
            self._content += self._codec.encode(record)
            self._offsets.append(len(self._content))
            if len(self._content) >= SHARD_BYTES:
                self._flush()

    def _flush(self) -> None:
        if not self._content:
            return
        self._content += np.array(self._offsets, OFFSET).tobytes()
        digest = xxhash.xxh3_128_hexdigest(self._content)
        # The key includes the digest, so a second process that writes this part cannot replace a shard with other
        # content.
        key = f"shards/{self._split}-{self._part:05}-{len(self._shards):03}-{digest[:12]}.bin"
        self._store.write(key, memoryview(self._content))
        self._shards.append(DataShard(key, len(self._offsets) - 1, len(self._content), digest))
        self._content, self._offsets = bytearray(), [0]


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
                writers[split_of(item, position, held_out)].add(record)
        on_item(broken)
    return {"splits": {split: writer.finish() for split, writer in writers.items()}, "broken": broken}
