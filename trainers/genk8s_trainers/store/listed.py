"""A view of a store that answers from one listing, to save the requests for further listings and missing keys."""

from collections.abc import Iterable
from typing import NoReturn

from genk8s_trainers.store.base import MissingKeyError, Store


class ListedStore(Store):
    """It only reads, and sees nothing that was added after it was made."""

    def __init__(self, store: Store) -> None:
        self.url, self._store, self._sizes = store.url, store, store.sizes()

    def read(self, key: str) -> bytes:
        return self._store.read(self._listed(key))

    def read_range(self, key: str, start: int, length: int) -> bytes:
        return self._store.read_range(self._listed(key), start, length)

    def sizes(self, prefix: str = "") -> dict[str, int]:
        return {key: size for key, size in self._sizes.items() if key.startswith(prefix)}

    def children(self, prefix: str = "") -> list[str]:
        return sorted({key[len(prefix) :].partition("/")[0] for key in self.sizes(prefix)})

    def write(self, key: str, content: bytes | memoryview) -> NoReturn:
        raise NotImplementedError

    def create(self, key: str, content: bytes) -> NoReturn:
        raise NotImplementedError

    def delete(self, keys: Iterable[str]) -> NoReturn:
        raise NotImplementedError

    def abort_uploads(self, prefix: str, keep: str | None = None) -> NoReturn:
        raise NotImplementedError

    def _listed(self, key: str) -> str:
        if key not in self._sizes:
            raise MissingKeyError(f"{self.url}/{key} does not exist.")
        return key
