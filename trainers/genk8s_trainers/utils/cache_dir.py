"""Where this machine keeps what can be fetched or computed again."""

import math
import os
from pathlib import Path

CACHE_VARIABLE = "GENK8S_CACHE"
DISK_VARIABLE = "GENK8S_DISK"
GIB_BESIDE_SHARDS = 10
"""Of a pod's disk, this much is left for weights, packages, compiled code and logs, or a third if that is less."""
_POD_SCRATCH = "/tmp"


def cache_folder(name: str) -> Path:
    """One part of the cache that the processes of a node share. It may not exist yet."""
    return Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache" / "genk8s").expanduser().absolute() / name


def room_for_shards() -> float:
    """The bytes that shards may take of the ephemeral storage that this pod has requested, if they are kept there."""
    requested = os.environ.get(DISK_VARIABLE, "")
    if not (requested.isdecimal() and int(requested) and cache_folder("").is_relative_to(_POD_SCRATCH)):
        return math.inf
    return int(requested) - min(int(requested) // 3, GIB_BESIDE_SHARDS * 2**30)
