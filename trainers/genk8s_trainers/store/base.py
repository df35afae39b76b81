"""The small interface that a folder and an S3 prefix share. Keys are relative and use `/`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from genk8s_trainers.errors import Genk8sError, UserError


class StoreError(Genk8sError):
    """The store did not do what was asked. It says nothing about whether a key exists."""


class StoreAccessError(StoreError, UserError):
    """The bucket or folder is missing, or refuses us."""


class NoAccessError(StoreAccessError):
    """This process has no credentials, or lacks the permission. Another, such as a pod, may still have access."""


class MissingKeyError(Genk8sError):
    """The store answered that it has no such key."""


class DamagedError(Genk8sError):
    """What was read is not what was written."""


class Store(ABC):
    url: str
    has_answered = False
    """Whether the credentials are known to have worked. If so, a refusal may be passing, and is retried."""

    @abstractmethod
    def read(self, key: str) -> bytes:
        """The whole object. Raises `MissingKeyError` only if the store says that it does not exist."""

    @abstractmethod
    def read_range(self, key: str, start: int, length: int) -> bytes:
        """`length` bytes of an object from offset `start`, or fewer if it ends before."""

    @abstractmethod
    def write(self, key: str, content: bytes | memoryview) -> None:
        """Store an object from memory. Readers see all of it or none."""

    @abstractmethod
    def create(self, key: str, content: bytes) -> bool:
        """Store a small object unless the key exists, and say whether the key now holds `content`."""

    @abstractmethod
    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Every key below a folder-like prefix, which is empty or ends in `/`, with its size."""

    @abstractmethod
    def children(self, prefix: str = "") -> list[str]:
        """The sorted names directly below a folder-like prefix."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Remove these keys, in order. Missing ones are ignored."""

    @abstractmethod
    def abort_uploads(self, prefix: str, keep: str | None = None) -> None:
        """Discard the half-written objects below `prefix`, except those whose key contains `keep`."""

    def below(self, path: str) -> "Store":
        """The store of a folder in this one, which shares its connections."""
        raise NotImplementedError

    def folders(self) -> dict[str, bool]:
        """The folders at the top, each with whether it is a link."""
        raise NotImplementedError

    def inventory(self) -> Mapping[str, int | None]:
        """Like `sizes`, with half-written files. A link is not followed, and has no size."""
        return self.sizes()

    def drop_empty_folders(self, names: Iterable[str]) -> None:  # noqa: B027
        """Remove these folders and those in them, as far as they hold no file."""

    def read_json(self, key: str) -> dict[str, Any] | None:
        """The JSON object at `key`, or None if there is no such key."""
        try:
            value = json.loads(self.read(key))
        except MissingKeyError:
            return None
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise DamagedError(f"{self.url}/{key} is damaged: it is not a JSON object.")
        return value

    def write_json(self, key: str, value: dict[str, Any]) -> None:
        self.write(key, _encode(value))

    def create_json(self, key: str, value: dict[str, Any]) -> bool:
        return self.create(key, _encode(value))

    def _holds(self, key: str, content: bytes) -> bool:
        try:
            return self.read(key) == content
        except MissingKeyError:
            # Whoever created it first has deleted it since.
            return False


def _encode(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
