"""Where this machine keeps what can be fetched or computed again."""

import os
from pathlib import Path

CACHE_VARIABLE = "GENK8S_CACHE"


def cache_folder(name: str) -> Path:
    """One part of the cache that the processes of a node share. It may not exist yet."""
    return Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache" / "genk8s").expanduser().absolute() / name
