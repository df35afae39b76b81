"""Reading and writing the small JSON records of a run."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from genk8s_trainers.errors import UserError
from genk8s_trainers.store import DamagedError, Store

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")


class NewerFormatError(UserError):
    """A later release wrote it."""


def read_record(store: Store, key: str, kind: type[T]) -> T | None:
    """Read the dataclass at `key`.

    A damaged record counts as missing, as it is informational and must not stop a resume.
    """
    try:
        stored = store.read_json(key)
        return None if stored is None else from_fields(kind, stored)
    except (DamagedError, TypeError):
        log.warning("%s/%s is damaged, and is ignored.", store.url, key)
        return None


def from_fields(kind: type[T], stored: Mapping[str, Any]) -> T:
    """Build a dataclass from stored fields, ignoring any that a later release added."""
    known = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in stored.items() if name in known})


def check_format(found: object, supported: int, what: str) -> None:
    if not isinstance(found, int) or found > supported:
        raise NewerFormatError(
            f"{what} has format version {found}, and this genk8s reads up to {supported}. Upgrade genk8s."
        )


def read_all(read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map `read` over the items on threads, because each read costs a round trip to S3."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(read, items))
