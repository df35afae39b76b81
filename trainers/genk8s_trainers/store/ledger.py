"""The ledger of a folder of samples: which files genk8s wrote there, and so may replace.

A record names each file before the file is written, so the files of a draw that was killed are still known as ours.
Any number of processes may write one draw. When it is whole, one of them folds the records into the ledger.
"""

import json
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

import xxhash

from genk8s_trainers.errors import UserError
from genk8s_trainers.store import MissingKeyError, Store
from genk8s_trainers.store.records import check_format, read_all

FORMAT = 2
LEDGER = ".genk8s-samples.json"
RECORDS = ".genk8s-samples/"
RECORD_NAME = re.compile(r"[0-9a-f]{32}\.json")

# One record covers a group of files, which is stored when it reaches any of these.
_GROUP_FILES, _GROUP_BYTES, _GROUP_SECONDS = 1024, 64 * 2**20, 2.0

Digest = tuple[int, str] | None
"""A file's size and XXH3-128 checksum. Version 1 has neither."""


def parse_ledger(content: bytes, where: str) -> dict[str, Digest]:
    """The files that a ledger or one of its records lists."""
    try:
        ledger = json.loads(content)
        check_format(ledger["format_version"], FORMAT, where)
        files: dict[str, Digest]
        if ledger["format_version"] == 1:
            files = dict.fromkeys(ledger["files"])
        else:
            files = {key: (int(entry["size"]), str(entry["checksum"])) for key, entry in ledger["files"].items()}
        if all(map(_is_below, files)):
            return files
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
        pass
    raise UserError(f"{where} is damaged. Remove it; the files that it listed then count as your own.")


def _is_below(key: str) -> bool:
    return not {"", ".", ".."} & set(key.split("/"))


def _digest(content: bytes | memoryview) -> tuple[int, str]:
    return len(content), xxhash.xxh3_128_hexdigest(content)


def _encoded(files: Mapping[str, Digest]) -> bytes:
    entries = {key: {"size": digest[0], "checksum": digest[1]} for key, digest in sorted(files.items()) if digest}
    return json.dumps({"format_version": FORMAT, "files": entries}).encode() + b"\n"


class Ledger:
    ledger_key, records_prefix = LEDGER, RECORDS
    noun, verb = "sample", "drawn"

    def __init__(self, store: Store) -> None:
        self.store = store
        self._finished: dict[str, Digest] = {}
        self._announced: dict[str, set[Digest]] = {}
        self._records: set[str] = set()
        self._load()

    @property
    def listed(self) -> set[str]:
        """The keys of the files that genk8s has written here, or began to."""
        return {*self._finished, *self._announced}

    def write(self, files: Iterable[tuple[str, bytes | memoryview]]) -> list[str]:
        """Store files of the new draw, and return their keys. A file that is not an unchanged sample is refused."""
        keys, group, size, began = [], dict[str, bytes | memoryview](), 0, time.monotonic()
        for key, content in files:
            if not _is_below(key):
                raise UserError(f"The family names a sample {key[:200]!r}. Give a plain path below --out.")
            keys.append(key)
            group[key] = content
            size += len(content)
            if len(group) >= _GROUP_FILES or size >= _GROUP_BYTES or time.monotonic() - began >= _GROUP_SECONDS:
                self._write_group(group)
                group, size, began = {}, 0, time.monotonic()
        if group:
            self._write_group(group)
        return keys

    def check_free(self, keys: Collection[str]) -> None:
        """Raise `UserError` if one of these files exists and is not a sample as we wrote it."""
        suspects = _those(self._is_foreign, keys)
        if suspects:
            # Another process of this draw may have written them since we read the records.
            self._load()
        for key in filter(self._is_foreign, suspects):
            changed, foreign = f"has changed since it was {self.verb}", f"exists, and is not an earlier {self.noun}"
            fault = changed if self._digests(key) else foreign
            raise UserError(f"{self.store.url}/{key} {fault}. Move it away, or choose another --out.")

    def check_not_input(self, below: str) -> None:
        """Raise `UserError` if the input, which is this file or folder of the store, consists of earlier samples."""
        listed, prefix = self.listed, f"{below}/" if below else ""
        kinds = tuple({key.rpartition(".")[2] for key in listed if key.startswith(prefix)})
        alike = [key for key in self.store.sizes(prefix) if key.endswith(kinds)] if kinds else [below]
        visible = {key for key in alike if not key.startswith(".")}
        if visible and visible <= listed:
            raise UserError(
                f"The input is the earlier draw in {self.store.url}, which this one would replace. "
                "Choose another --out."
            )

    def finish(self, keys: Collection[str]) -> None:
        """Make these files the folder's draw, and remove what is left of earlier ones. It can be repeated."""
        self._load()
        left_over = self.listed - set(keys)
        self.store.delete(_those(lambda key: self._stored(key) in self._digests(key), sorted(left_over)))
        self.store.write(self.ledger_key, _encoded({key: self._written(key) for key in keys}))
        self.store.delete(self.records_prefix + name for name in sorted(self._records))

    def _write_group(self, files: Mapping[str, bytes | memoryview]) -> None:
        self.check_free(files)
        digests, name = {key: _digest(content) for key, content in files.items()}, f"{uuid.uuid4().hex}.json"
        self.store.write(self.records_prefix + name, _encoded(digests))
        self._note(name, digests)
        for key, content in files.items():
            self.store.write(key, content)

    def _load(self) -> None:
        # The records come first: one that is gone by now has been folded into the ledger.
        new = list(filter(RECORD_NAME.fullmatch, set(self.store.children(self.records_prefix)) - self._records))
        for name, files in zip(new, read_all(self._read, [self.records_prefix + name for name in new]), strict=True):
            self._note(name, files)
        self._finished = self._read(self.ledger_key)

    def _read(self, key: str) -> dict[str, Digest]:
        try:
            return parse_ledger(self.store.read(key), f"{self.store.url}/{key}")
        except MissingKeyError:
            return {}

    def _note(self, record: str, files: Mapping[str, Digest]) -> None:
        self._records.add(record)
        for key, digest in files.items():
            self._announced.setdefault(key, set()).add(digest)

    def _digests(self, key: str) -> set[Digest]:
        """The digests of every content that genk8s may have written under this key."""
        return self._announced.get(key, set()) | ({self._finished[key]} if key in self._finished else set())

    def _stored(self, key: str) -> Digest | Literal[False]:
        """The file's digest in the form that the ledger has for it, or False if there is no such file."""
        digests = self._digests(key)
        try:
            # Reading one byte more than the largest known size is enough to recognise a larger file.
            content = self.store.read_range(key, 0, max((each[0] for each in digests if each), default=0) + 1)
        except MissingKeyError:
            return False
        found = _digest(content)
        return None if None in digests and found not in digests else found

    def _is_foreign(self, key: str) -> bool:
        return self._stored(key) not in (False, *self._digests(key))

    def _written(self, key: str) -> Digest:
        """The digest to record for a key.

        If several contents were announced for it, the file is read to see which won.
        """
        digests = self._announced.get(key) or self._digests(key)
        if len(digests) == 1:
            return next(iter(digests))
        found = self._stored(key)
        return found if found and found in digests else None


def _those(test: Callable[[str], bool], keys: Collection[str]) -> list[str]:
    return [key for key, holds in zip(keys, read_all(test, keys), strict=True) if holds]
