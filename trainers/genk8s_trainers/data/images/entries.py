"""An image with what its source says of it, which each format's reader fills in."""

import dataclasses
import functools
from collections.abc import Callable

from genk8s_trainers.data.files import SourceFile, unreadable
from genk8s_trainers.data.names import series_of

Folders = tuple[str, ...]


@dataclasses.dataclass(slots=True)
class Entry:
    file: SourceFile
    folders: Folders
    """The folders above it. A shard counts as a folder with the name of its series, which may be empty."""
    is_packed: bool = False
    """Whether it is in a shard, so that its path depends on how the set was cut up."""
    is_described: bool = False
    """Whether a table or a side file gives its class, and not its folder."""
    label: int | str | None = None
    split: str | None = None
    split_folder: str = ""
    caption: Callable[[], str] | None = None
    bundle: str = ""
    is_broken: bool = False

    def break_with(self, reason: str) -> None:
        """Make it count as broken when it is read."""
        self.file = dataclasses.replace(self.file, read_range=unreadable(reason))
        self.is_broken = True


def entry_of(file: SourceFile, may_be_shard: bool = True) -> Entry:
    return Entry(file, *_folders_of(file.name.rpartition("/")[0], file.within if may_be_shard else 0))


@functools.lru_cache(maxsize=1024)
def _folders_of(folder: str, within: int) -> tuple[Folders, bool]:
    folders = folder.split("/") if folder else []
    if not 0 < within <= len(folders) or (series := series_of(folders[-within].rpartition("\\")[2])) is None:
        return tuple(folders), False
    folders[-within] = series
    return tuple(folders), True
