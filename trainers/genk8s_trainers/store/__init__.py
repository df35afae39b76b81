"""Object storage: a folder or an S3 prefix behind one interface."""

from pathlib import Path

from genk8s_trainers.errors import UserError
from genk8s_trainers.store.base import DamagedError, MissingKeyError, Store, StoreAccessError, StoreError
from genk8s_trainers.store.folder import FolderStore

__all__ = ["DamagedError", "MissingKeyError", "Store", "StoreAccessError", "StoreError", "is_remote", "open_store"]

CLIENT_RETRY_SECONDS = 5.0


def is_remote(url: str) -> bool:
    return url.lower().startswith("s3://")


def open_store(url: str, retry_seconds: float = CLIENT_RETRY_SECONDS, stall_seconds: float = 60) -> Store:
    """Open a folder or an `s3://bucket/prefix`, without touching it. Failed requests are retried for a while.

    A request fails if S3 is silent for `stall_seconds`.
    """
    if is_remote(url):
        # boto3 takes a fifth of a second to import, which commands on folders need not pay.
        from genk8s_trainers.store.s3 import S3Store

        return S3Store(url, retry_seconds, stall_seconds)
    if "://" in url:
        raise UserError(f"{url.split('://')[0]}:// URLs are not supported. Use a folder or s3://bucket/prefix.")
    if not url:
        raise UserError("The location is empty. Use a folder or s3://bucket/prefix.")
    try:
        return FolderStore(Path(url).expanduser())
    except RuntimeError:
        raise UserError(f"{url} names the home of a user who does not exist. Correct it, or write ./{url}.") from None
