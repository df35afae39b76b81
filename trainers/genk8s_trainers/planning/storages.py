"""Counting the bytes of the tensors that are alive."""

import dataclasses
import weakref

import torch
from torch import Tensor


@dataclasses.dataclass
class Storage:
    size: int
    is_activation: bool
    is_known: bool
    """Whether it holds the values that training would."""
    watch: object


class Storages:
    """It goes by storages, so a view costs nothing, and a tensor counts for as long as autograd keeps it."""

    def __init__(self) -> None:
        self.is_in_forward = False
        self._live: dict[int, Storage] = {}
        self._bytes = self._activation_bytes = self.peak_bytes = self.activation_bytes_at_peak = 0

    def of(self, tensor: Tensor, is_known: bool = True) -> Storage:
        """A storage that is met for the first time counts from now on."""
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._live:
            self._live[key] = Storage(0, self.is_in_forward, is_known, weakref.ref(storage, lambda _: self._free(key)))
        self.note_size(storage)
        return self._live[key]

    def note_size(self, storage: torch.UntypedStorage) -> None:
        if (entry := self._live.get(storage._cdata)) and entry.size != storage.nbytes():
            self._resize(entry, storage.nbytes())

    def reset_peak(self) -> None:
        self.peak_bytes, self.activation_bytes_at_peak = self._bytes, self._activation_bytes

    def _free(self, key: int) -> None:
        self._resize(self._live.pop(key), 0)

    def _resize(self, entry: Storage, size: int) -> None:
        growth, entry.size = size - entry.size, size
        self._bytes += growth
        self._activation_bytes += growth * entry.is_activation
        if self._bytes > self.peak_bytes:
            self.reset_peak()
