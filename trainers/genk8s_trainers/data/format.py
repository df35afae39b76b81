"""The stored form of prepared data: a manifest, and shards of records that end in their index.

A record is a checksum, the axis lengths of its fields, and their values. All numbers are little-endian.
If the top bit of a field's first length is set, its value is the size and the bytes of an image file.
"""

import dataclasses
import hashlib
import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from genk8s_trainers.data.compressed import pixels_of
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Record
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import DamagedError, Store

FORMAT = 2
MANIFEST = "genk8s-data.json"
OFFSET = np.dtype("<u8")
SHARD_NAME = re.compile(r"shards/[\w-]+\.bin")
_CHECKSUM = struct.Struct("<Q")
_IS_FILE, _FILE_SIZE = 2**31, struct.Struct("<I")

Fields = Mapping[str, Mapping[str, Any]]
"""The `dtype` and `axes` of each field, by name. A string is stored as its UTF-8 bytes, and marked as `text`."""


@dataclasses.dataclass(frozen=True)
class DataShard:
    key: str
    count: int
    size: int
    digest: str

    @property
    def index_start(self) -> int:
        """The index has the start of each record and the end of the last one."""
        return self.size - (self.count + 1) * OFFSET.itemsize


def store_shard(store: Store, prefix: str, records: Sequence[bytes | memoryview]) -> DataShard:
    content = b"".join([*records, np.cumsum([0, *map(len, records)]).astype(OFFSET).tobytes()])
    digest = xxhash.xxh3_128_hexdigest(content)
    # The key includes the digest, so a second process that writes this part cannot replace a shard with other content.
    store.write(key := f"{prefix}-{digest[:12]}.bin", content)
    return DataShard(key, len(records), len(content), digest)


def parse_index(content: bytes, count: int, size: int) -> NDArray[Any] | None:
    """The index at the end of a shard of `count` records and `size` bytes, or None if it is damaged."""
    if len(content) != (count + 1) * OFFSET.itemsize:
        return None
    index = np.frombuffer(content, OFFSET)
    return index if index[0] == 0 and index[-1] == size - len(content) and (index[1:] > index[:-1]).all() else None


def fields_of(record: Record) -> Fields:
    arrays = {name: _as_array(record[name]) for name in sorted(record)}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise UserError(
                f"The field {name!r} has the type {array.dtype}. Records hold only arrays of numbers, and str."
            )
    marks = {name: {"text": True} if isinstance(record[name], str) else {} for name in arrays}
    return {name: {"dtype": array.dtype.name, "axes": array.ndim, **marks[name]} for name, array in arrays.items()}


def _as_array(value: Any) -> Any:
    return np.frombuffer(value.encode(errors="replace"), np.uint8) if isinstance(value, str) else np.asarray(value)


class Codec:
    def __init__(self, fields: Fields) -> None:
        self._fields = [(name, np.dtype(f["dtype"]).newbyteorder("<"), f["axes"]) for name, f in sorted(fields.items())]
        self._texts = [name for name, field in fields.items() if field.get("text")]
        self._header = struct.Struct(f"<Q{sum(axes for _, _, axes in self._fields)}I")
        self._last: tuple[bytes | None, list[tuple[str, tuple[int, ...], np.dtype[Any], int]]] = None, []

    def encode(self, record: Record, may_compress: bool = False) -> bytes:
        lengths, values = list[int](), list[bytes]()
        for name, dtype, axes in self._fields:
            array, file = np.asarray(_as_array(record[name]), dtype), getattr(record[name], "file", None)
            if axes == 3 and len(array) >= _IS_FILE:
                raise UserError(f"The field {name!r} has over 2^31 rows. Divide it among several records.")
            if may_compress and file:
                lengths += [len(array) | _IS_FILE, *array.shape[1:]]
                values += [_FILE_SIZE.pack(len(file)), file]
            else:
                lengths += array.shape
                values.append(array.tobytes())
        body = b"".join([self._header.pack(0, *lengths)[_CHECKSUM.size :], *values])
        return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body)) + body

    def decode(self, content: bytes) -> Record | None:
        """Return the record as read-only arrays, or None if its checksum is wrong."""
        if len(content) < self._header.size:
            return None
        if _CHECKSUM.unpack_from(content)[0] != xxhash.xxh3_64_intdigest(memoryview(content)[_CHECKSUM.size :]):
            return None
        # Most sets have one shape for all records, so the last one's layout is tried first.
        lengths, layout = self._last
        if content[_CHECKSUM.size : self._header.size] == lengths:
            record = {name: np.ndarray(shape, dtype, content, offset) for name, shape, dtype, offset in layout}
        else:
            record = self._parse(content)
        return record | {name: record[name].tobytes().decode() for name in self._texts} if self._texts else record

    def _parse(self, content: bytes) -> dict[str, Any]:
        _, *lengths = self._header.unpack_from(content)
        record, layout, offset = {}, [], self._header.size
        for name, dtype, axes in self._fields:
            shape, lengths = tuple(lengths[:axes]), lengths[axes:]
            if axes == 3 and shape[0] >= _IS_FILE:
                start = offset + _FILE_SIZE.size
                offset = start + _FILE_SIZE.unpack_from(content, offset)[0]
                record[name] = pixels_of(content[start:offset], (shape[0] - _IS_FILE, *shape[1:]))
            else:
                record[name] = np.ndarray(shape, dtype, content, offset)
                layout.append((name, shape, dtype, offset))
                offset += math.prod(shape) * dtype.itemsize
        if len(layout) == len(record):
            self._last = content[_CHECKSUM.size : self._header.size], layout
        return record


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint_of(kind: str, info: Mapping[str, Any], splits: Mapping[str, Any]) -> str:
    """Hash the records and their order. Where they came from and which process wrote them make no difference."""
    content = {
        name: [split["fields"], [shard["digest"] for shard in split["shards"]]] for name, split in splits.items()
    }
    return digest_of([kind, info, content])


def read_manifest(store: Store) -> dict[str, Any] | None:
    manifest = store.read_json(MANIFEST)
    if manifest is None:
        return None
    if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT:
        raise UserError(f"{store.url} has data format {manifest['format']}, newer than this genk8s. Upgrade genk8s.")
    try:
        splits = manifest["splits"]
        shards = [shard for name in (TRAIN, HELD_OUT) for shard in shards_of(splits[name])]
        intact = manifest["fingerprint"] == fingerprint_of(manifest["kind"], manifest["info"], splits) and all(
            SHARD_NAME.fullmatch(shard.key) and shard.digest.isalnum() and shard.count > 0 and shard.index_start > 0
            for shard in shards
        )
    except (KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise DamagedDataError(f"{store.url}/{MANIFEST}")
    return manifest


def shards_of(split: Mapping[str, Any]) -> list[DataShard]:
    return [DataShard(shard["key"], shard["count"], shard["size"], shard["digest"]) for shard in split["shards"]]


class DamagedDataError(DamagedError, UserError):
    def __str__(self) -> str:
        return f"{self.args[0]} is missing or damaged. Copy the data again, or prepare them anew."
