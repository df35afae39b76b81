"""The room that the cache has on the disk, and which pieces give way to others."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from genk8s_trainers.data.streaming.plans import COMING

FREE_SHARE = 0.2
# GENK8S_CACHE may name a folder that has other files under shards/, which must not be evicted.
_CACHED = re.compile(rf"([0-9a-f]{{32}}(-\d+-\d+)?\.bin)({re.escape(COMING)})?")


class Space:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sizes: dict[str, int] = {}
        """Of the pieces that are here or coming, with the least recently needed first."""
        self.used = 0

    def scan(self) -> set[str]:
        """Take in what other processes have added or removed. Returns the pieces that are marked as coming."""
        found, coming = {}, set()
        # A piece that is renamed during a listing may be missed under both names, and then is in the second listing.
        for _ in range(2):
            with os.scandir(self._folder) as entries:
                for entry in entries:
                    if (match := _CACHED.fullmatch(entry.name)) and match[1] not in found:
                        with contextlib.suppress(FileNotFoundError):
                            found[match[1]] = entry.stat().st_mtime, entry.stat().st_size
                            coming |= {match[1]} if match[3] else set()
        order = [*sorted(found.keys() - self.sizes.keys(), key=found.__getitem__), *self.sizes]
        self.sizes = {name: found[name][1] for name in order if name in found}
        self.used = sum(self.sizes.values())
        return coming

    def room(self, limit: int, unwritten: int) -> int:
        """The most that the cache may hold now. `unwritten` bytes are reserved, but not on the disk yet."""
        disk = shutil.disk_usage(self._folder)
        # As `df` does, this leaves out the blocks that only root may use.
        spare = int((disk.used + disk.free) * FREE_SHARE)
        return max(0, min(limit, self.used - unwritten + disk.free - spare))

    def reserve(self, name: str, size: int) -> None:
        # The file is sparse. Its size tells the fetchers of other data how much room is taken.
        with (self._folder / (name + COMING)).open("wb") as file:
            file.truncate(size)
        self.sizes[name] = size
        self.used += size

    def touch(self, name: str) -> None:
        self.sizes[name] = self.sizes.pop(name)

    def remove(self, name: str) -> None:
        for suffix in (COMING, ""):
            (self._folder / (name + suffix)).unlink(missing_ok=True)
        self.used -= self.sizes.pop(name, 0)

    def victims(self, planned: Sequence[Mapping[str, object]]) -> Iterator[str]:
        """First the pieces that no plan names, then those of each mapping in turn, from the one needed last."""
        yield from [name for name in self.sizes if not any(name in names for names in planned)]
        for names in planned:
            yield from (name for name in reversed(list(names)) if name in self.sizes)
