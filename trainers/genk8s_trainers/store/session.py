"""The boto3 session that a process's stores share. Each session would ask STS for credentials of its own."""

import functools
import os
import threading
from typing import TYPE_CHECKING

import boto3
import botocore.config

from genk8s_trainers.store.base import StoreAccessError
from genk8s_trainers.store.gcs import translate_condition

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class Session:
    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self.is_refused = False
        """Whether its credentials have failed, so that the next store should read them again."""
        self.fenced_buckets: set[str] = set()
        """Those that have been seen to refuse a conditional write."""
        self._boto: boto3.Session | None = None

    @property
    def is_used(self) -> bool:
        return self._boto is not None

    def client(self, stall_seconds: float) -> "S3Client":
        config = botocore.config.Config(
            retries={"total_max_attempts": 1},
            connect_timeout=5,
            read_timeout=stall_seconds,
            max_pool_connections=32,
            tcp_keepalive=True,
            # Several stores refuse boto3's default trailers, so uploads carry Content-MD5 instead.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        # A boto3 session is not safe for threads, although its clients are.
        with _lock:
            self._boto = self._boto or boto3.Session()
            try:
                client = self._boto.client("s3", config=config)
            except ValueError:
                raise StoreAccessError(f"{endpoint_variable()} is not a URL. Write it as https://host:port.") from None
            credentials = self._boto.get_credentials()
        if credentials:
            client.meta.events.register("before-send.s3.PutObject", functools.partial(translate_condition, credentials))
        return client


_lock = threading.Lock()
_current: Session | None = None


def shared_session() -> Session:
    """The session for the present `AWS_` variables."""
    global _current
    settings = {name: value for name, value in os.environ.copy().items() if name.startswith("AWS_")}
    with _lock:
        if _current is None or _current.settings != settings or _current.is_refused:
            _current = Session(settings)
        return _current


def endpoint_variable() -> str:
    """The variable to correct. AWS_ENDPOINT_URL works too, but it also redirects STS and every other service."""
    is_general = os.getenv("AWS_ENDPOINT_URL") and not os.getenv("AWS_ENDPOINT_URL_S3")
    return "AWS_ENDPOINT_URL" if is_general else "AWS_ENDPOINT_URL_S3"


def _forget() -> None:
    """A forked process must share neither its parent's connections to STS nor a lock that another thread held."""
    global _current, _lock
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
