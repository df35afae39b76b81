"""A store under an S3 prefix. Credentials, region and endpoint come from boto3's usual sources."""

import contextlib
import functools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import boto3
import botocore.config
import botocore.exceptions as boto_errors
import urllib3.exceptions
from boto3.exceptions import Boto3Error

from genk8s_trainers.errors import UserError
from genk8s_trainers.store.base import MissingKeyError, NoAccessError, Store, StoreAccessError, StoreError
from genk8s_trainers.utils.range_file import RangeFile

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

log = logging.getLogger(__name__)
T = TypeVar("T")

PART_BYTES = 32 * 2**20
_PARALLEL_PARTS = 4
_MAX_PARTS = 10_000
_FAILURES = (boto_errors.BotoCoreError, boto_errors.ClientError, Boto3Error, urllib3.exceptions.HTTPError)
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"}
_REFUSED = {"AccessDenied", "AllAccessDisabled", "InvalidAccessKeyId", "SignatureDoesNotMatch", "403"}
_TRANSIENT = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted", "InternalError"}
_NO_CREDENTIALS = (boto_errors.NoCredentialsError, boto_errors.PartialCredentialsError, boto_errors.ProfileNotFound)


class S3Store(Store):
    def __init__(self, url: str, retry_seconds: float, stall_seconds: float = 60) -> None:
        self._bucket, _, prefix = url[len("s3://") :].partition("/")
        if "@" in url and ":" in url.partition("@")[0][len("s3://") :]:
            raise UserError("An s3:// URL cannot hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if not self._bucket:
            raise UserError(f"{url} names no bucket. Write s3://bucket/prefix.")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.url = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self._retry_seconds, self._stall_seconds = retry_seconds, stall_seconds
        self._lock = threading.Lock()
        self._cached_client: S3Client | None = None

    def read(self, key: str) -> bytes:
        return self._retry("read", key, lambda s3: s3.get_object(**self._address(key))["Body"].read())

    def read_range(self, key: str, start: int, length: int) -> bytes:
        def get(s3: "S3Client") -> bytes:
            try:
                return s3.get_object(**self._address(key), Range=f"bytes={start}-{start + length - 1}")["Body"].read()
            except boto_errors.ClientError as error:
                if _code(error) != "InvalidRange":
                    raise
                return b""

        return self._retry("read", key, get) if length > 0 else b""

    def write(self, key: str, content: bytes | memoryview) -> None:
        view = memoryview(content)
        if len(view) <= PART_BYTES:
            self._retry("write", key, lambda s3: s3.put_object(**self._address(key), Body=_reader(view)))
        else:
            self._write_in_parts(key, view)

    def create(self, key: str, content: bytes) -> bool:
        def put(s3: "S3Client") -> bool:
            try:
                s3.put_object(**self._address(key), Body=content, IfNoneMatch="*")
            except boto_errors.ClientError as error:
                if _code(error) != "PreconditionFailed":
                    raise
                return False
            return True

        # An earlier try of ours may have landed although its answer was lost.
        return self._retry("write", key, put) or self._holds(key, content)

    def download(self, key: str, path: Path) -> None:
        """Copy an object of any size to a file."""
        self._retry("read", key, lambda s3: s3.download_file(**self._address(key), Filename=str(path)))

    def sizes(self, prefix: str = "") -> dict[str, int]:
        return {key: item["Size"] for key, item in self._objects(prefix).items()}

    def listing(self, name: str) -> dict[str, tuple[int, str]]:
        """The size and ETag of the object `name`, or of each object in the folder `name`, by key."""
        folder = f"{name}/" if name else ""
        found = self._objects(name).items()
        return {key: (item["Size"], item["ETag"]) for key, item in found if key == name or key.startswith(folder)}

    def children(self, prefix: str = "") -> list[str]:
        keys = []
        for page in self._pages("list_objects_v2", prefix, Delimiter="/"):
            keys += [item["Key"] for item in page.get("Contents", [])]
            keys += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return sorted({key[len(self._prefix + prefix) :].rstrip("/") for key in keys} - {""})

    def delete(self, keys: Iterable[str]) -> None:
        # Keys are deleted one by one, because the bulk call always sends a checksum that several stores refuse.
        for key in keys:
            self._retry("delete", key, methodcaller("delete_object", **self._address(key)))

    def abort_uploads(self, prefix: str, keep: str | None = None) -> None:
        pages = self._pages("list_multipart_uploads", prefix)
        if not any(page.get("Uploads") for page in pages):
            # MinIO lists uploads only for a whole key or the whole bucket, so list them all and filter below.
            with contextlib.suppress(StoreAccessError):
                pages = self._pages("list_multipart_uploads", None)
        for upload in (upload for page in pages for upload in page.get("Uploads", [])):
            key = upload["Key"][len(self._prefix) :]
            if upload["Key"].startswith(self._prefix + prefix) and not (keep and keep in key):
                self._retry("abort the upload of", key, functools.partial(self._abort, key, upload["UploadId"]))

    def _write_in_parts(self, key: str, view: memoryview) -> None:
        """Do a multipart upload by hand. boto3's managed one copies each part, and starts over when one fails."""
        address = self._address(key)
        upload = self._retry("write", key, lambda s3: s3.create_multipart_upload(**address))["UploadId"]
        size = max(PART_BYTES, -(-len(view) // _MAX_PARTS))

        def send(start: int) -> "CompletedPartTypeDef":
            number, part = start // size + 1, view[start : start + size]
            answer = self._retry(
                "write",
                key,
                lambda s3: s3.upload_part(**address, UploadId=upload, PartNumber=number, Body=_reader(part)),
            )
            return {"PartNumber": number, "ETag": answer["ETag"]}

        def complete(s3: "S3Client") -> None:
            try:
                s3.complete_multipart_upload(**address, UploadId=upload, MultipartUpload={"Parts": parts})
            except boto_errors.ClientError as error:
                # The upload is gone if an earlier try completed it and only the answer was lost.
                if _code(error) != "NoSuchUpload" or self.sizes(key).get(key) != len(view):
                    raise

        try:
            with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
                parts = list(pool.map(send, range(0, len(view), size)))
            self._retry("write", key, complete)
        except StoreError:
            # If this fails too, the run's next pruning aborts it.
            with contextlib.suppress(*_FAILURES, RuntimeError):
                self._abort(key, upload, self._client())
            raise

    def _abort(self, key: str, upload: str, s3: "S3Client") -> None:
        with contextlib.suppress(s3.exceptions.NoSuchUpload):
            s3.abort_multipart_upload(**self._address(key), UploadId=upload)

    def _address(self, key: str) -> Any:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _objects(self, prefix: str) -> dict[str, Any]:
        listed = [item for page in self._pages("list_objects_v2", prefix) for item in page.get("Contents", [])]
        return {item["Key"][len(self._prefix) :]: item for item in listed if not item["Key"].endswith("/")}

    def _pages(self, operation: Any, prefix: str | None, **options: str) -> list[Any]:
        if prefix is not None:
            options["Prefix"] = self._prefix + prefix
        return self._retry(
            "list", prefix or "", lambda s3: list(s3.get_paginator(operation).paginate(Bucket=self._bucket, **options))
        )

    def _client(self) -> "S3Client":
        with self._lock:
            if self._cached_client is None:
                config = botocore.config.Config(
                    retries={"total_max_attempts": 1},
                    connect_timeout=5,
                    read_timeout=self._stall_seconds,
                    max_pool_connections=32,
                    tcp_keepalive=True,
                    # Several stores refuse boto3's default trailers, and a checkpoint carries its own checksums.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                    s3={"payload_signing_enabled": False},
                )
                try:
                    self._cached_client = boto3.Session().client("s3", config=config)
                except ValueError:
                    raise StoreAccessError("AWS_ENDPOINT_URL is not a URL. Write it as https://host:port.") from None
            return self._cached_client

    def _retry(self, action: str, key: str, request: "Callable[[S3Client], T]") -> T:
        deadline, pause = None, 0.1
        while True:
            try:
                answer = request(self._client())
            except (*_FAILURES, RuntimeError) as caught:
                error = _as_boto_error(caught)
                deadline = deadline or time.monotonic() + self._retry_seconds
                if not self._may_pass(error) or time.monotonic() + pause > deadline:
                    raise self._explain(error, action, key) from None
                if _code(error) in _EXPIRED | _REFUSED or isinstance(error, _NO_CREDENTIALS):
                    # A new session reads the credentials again, which may have been rotated.
                    self._cached_client = None
                log.warning("Retrying to %s %s/%s: %s", action, self.url, key, _describe(error))
                time.sleep(pause * (0.5 + random.SystemRandom().random() / 2))
                pause = min(2 * pause, 5.0)
            else:
                self.has_answered = True
                return answer

    def _may_pass(self, error: Exception) -> bool:
        code = _code(error)
        if code in _EXPIRED | _REFUSED or isinstance(error, _NO_CREDENTIALS):
            # Credentials that never worked are a mistake; ones that stop working may be renewed.
            return self.has_answered
        if isinstance(error, boto_errors.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            return code in _TRANSIENT or status == 429 or (status >= 500 and status != 501)
        return not isinstance(error, boto_errors.ParamValidationError)

    def _explain(self, error: Exception, action: str, key: str) -> Exception:
        code, failed = _code(error), f"Cannot {action} {self.url}/{key}"
        if action == "read" and code in ("NoSuchKey", "404"):
            self.has_answered = True
            return MissingKeyError(f"{self.url}/{key} does not exist.")
        if code in ("NoSuchBucket", "InvalidBucketName") or isinstance(error, boto_errors.ParamValidationError):
            return StoreAccessError(f"There is no bucket {self._bucket!r}. Create it, or check AWS_ENDPOINT_URL.")
        if isinstance(error, _NO_CREDENTIALS):
            return NoAccessError(
                f"{failed}: no S3 credentials found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        if code in _EXPIRED | _REFUSED:
            return (NoAccessError if code == "AccessDenied" else StoreAccessError)(
                f"{failed}: the store refused the credentials ({code}). Check or renew them, and the bucket's policy."
            )
        return StoreError(f"{failed}: {_describe(error)}. Check that the store is up, and AWS_ENDPOINT_URL.")


def _as_boto_error(error: Exception) -> Exception:
    """botocore raises a plain RuntimeError when credentials that it has just refreshed have expired too."""
    if isinstance(error, _FAILURES):
        return error
    if "still expired" not in str(error):
        raise error
    return boto_errors.ClientError({"Error": {"Code": "ExpiredToken"}}, "RefreshCredentials")


def _code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, boto_errors.ClientError) else ""


def _describe(error: Exception) -> str:
    """Name only the kind of failure, because a store's own message may quote a key id or a token."""
    return f"the store answered {_code(error)}" if _code(error) else type(error).__name__


def _reader(view: memoryview) -> Any:
    """A file over memory. `io.BytesIO` would first copy all of it."""
    return RangeFile(len(view), lambda start, length: bytes(view[start : start + length]))
