"""The model families that ship with genk8s, one folder each. They are found through entry points."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

# The client imports this package to read a family's settings, so it must stay quick to import.
if TYPE_CHECKING:
    from genk8s_trainers.data import Record, Records


@dataclasses.dataclass
class RecordList:
    """Built-in data that are held in memory, with the interface of a prepared split (`Records`)."""

    records: "Sequence[Record]"
    fingerprint: str

    def __len__(self) -> int:
        return len(self.records)

    def read(self, indices: Iterable[int]) -> "list[Record]":
        return [self.records[index] for index in indices]


@dataclasses.dataclass
class RecordDataset:
    """The base of a dataset with one sample for each record. A subclass adds `batch`."""

    records: "Records | RecordList"

    @property
    def fingerprint(self) -> str:
        return self.records.fingerprint

    def __len__(self) -> int:
        return len(self.records)
