"""Finding the runs below a folder or a prefix, at any depth."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from genk8s_trainers.store import DamagedError, Store, StoreAccessError
from genk8s_trainers.utils.progress import Progress

T = TypeVar("T")

_THREADS = 16
_PREPARED_DATA = "genk8s-data.json"


@dataclasses.dataclass
class Found:
    store: Store
    name: str
    """Its path below the place that was searched. Empty if that is itself a run."""
    header: dict[str, Any] | None
    """What `run.json` holds. None if there is a `fault`."""
    fault: str | None = None


def find_runs(
    top: Store, read: Callable[[Found], T], progress: Progress | None = None, skipped: Collection[str] = ()
) -> list[T]:
    """What `read` makes of each run, in the order of their names.

    It searches neither a run, nor prepared data, nor a hidden or `skipped` folder. A link counts only if it leads
    straight to a run, so the search cannot go in circles.
    """

    def visit(path: str, is_link: bool) -> tuple[list[T], list[tuple[str, bool]]]:
        store = top.below(path)
        try:
            header = store.read_json("run.json")
        except (DamagedError, StoreAccessError) as error:
            if not path and isinstance(error, StoreAccessError):
                raise
            return [read(Found(store, path, None, str(error)))], []
        # Other tools write a file of this name too.
        if header and {"family", "format_version"} <= header.keys():
            return [read(Found(store, path, header))], []
        folders: dict[str, bool] = {}
        with contextlib.suppress(*((StoreAccessError,) if path else ())):
            folders = {} if is_link else store.folders()
        if {"attempts", "checkpoints"} <= folders.keys():
            return [read(Found(store, path, None, f"{store.url}/run.json is missing or damaged."))], []
        if "shards" in folders and _PREPARED_DATA in store.children():
            return [], []
        inner = ((f"{path}/{name}".lstrip("/"), link) for name, link in folders.items() if not name.startswith("."))
        return [], [(name, link) for name, link in inner if name not in skipped]

    found: dict[str, list[T]] = {}
    level, done = [("", False)], 0
    with ThreadPoolExecutor(_THREADS) as pool:
        while level:
            following, total = list[tuple[str, bool]](), done + len(level)
            for (path, _), (runs, inner) in zip(level, pool.map(lambda each: visit(*each), level), strict=True):
                found[path] = runs
                following += inner
                done += 1
                if progress:
                    progress(done, total + len(following))
            level = following
    return [run for path in sorted(found) for run in found[path]]
