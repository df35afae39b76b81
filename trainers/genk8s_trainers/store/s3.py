"""A store under an S3 prefix. Credentials, region and endpoint come from boto3's usual sources."""

import base64
import contextlib
import copy
import functools
import hashlib
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import botocore.exceptions as boto_errors
import urllib3.exceptions
from boto3.exceptions import Boto3Error

from genk8s_trainers.errors import UserError
from genk8s_trainers.store.base import MissingKeyError, NoAccessError, Store, StoreAccessError, StoreError
from genk8s_trainers.store.session import Session, endpoint_variable, shared_session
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
_DAMAGED_ON_ITS_WAY = "BadDigest"
# These may come with the status 400, from KMS or STS as well as from S3.
_THROTTLED = re.compile("Throttl|SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded|IDPCommunicationError")
_NO_CREDENTIALS = (boto_errors.NoCredentialsError, boto_errors.PartialCredentialsError, boto_errors.ProfileNotFound)


class _Connection(NamedTuple):
    client: "S3Client"
    session: Session
    is_fresh: bool
    """Whether the credentials were read for this store, and not earlier for another."""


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
        self._connection: _Connection | None = None
        self._takes_checksums = True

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
            self._retry("write", key, lambda s3: self._upload(s3.put_object, key, view))
        else:
            self._write_in_parts(key, view)

    def create(self, key: str, content: bytes) -> bool:
        # Some servers ignore the condition without a word. So until this one has refused a write, look before writing,
        # and then write again to see it refuse.
        fenced = shared_session().fenced_buckets
        if self._bucket not in fenced:
            with contextlib.suppress(MissingKeyError):
                return self.read(key) == content
        if not self._put_if_absent(key, content):
            fenced.add(self._bucket)
            # An earlier try of ours may have landed although its answer was lost.
            return self._holds(key, content)
        # One more success proves nothing, as a peer may have deleted the key in between.
        if self._bucket not in fenced and all(self._put_if_absent(key, content) for _ in range(2)):
            raise StoreAccessError(
                f"The server of {self.url} ignores conditional writes, which keep two jobs off one run. "
                "Upgrade it, or use another."
            )
        fenced.add(self._bucket)
        return True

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

    def below(self, path: str) -> "S3Store":
        # A client takes tens of milliseconds to make, so the copy gets this one's.
        self._connect()
        inner = copy.copy(self)
        if path:
            inner._prefix, inner.url = f"{self._prefix}{path}/", f"{self.url}/{path}"
        return inner

    def folders(self) -> dict[str, bool]:
        pages = self._pages("list_objects_v2", "", Delimiter="/")
        names = (item["Prefix"][len(self._prefix) : -1] for page in pages for item in page.get("CommonPrefixes", []))
        return dict.fromkeys(filter(None, names), False)

    def delete(self, keys: Iterable[str]) -> None:
        # Keys are deleted one by one, because the bulk call always sends a checksum that several stores refuse.
        for key in keys:
            self._retry("delete", key, functools.partial(self._delete, key))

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

    def _put_if_absent(self, key: str, content: bytes) -> bool:
        def put(s3: "S3Client") -> bool:
            try:
                self._upload(s3.put_object, key, memoryview(content), IfNoneMatch="*")
            except boto_errors.ClientError as error:
                if _code(error) != "PreconditionFailed":
                    raise
                return False
            return True

        return self._retry("write", key, put)

    def _write_in_parts(self, key: str, view: memoryview) -> None:
        """Do a multipart upload by hand. boto3's managed one copies each part, and starts over when one fails."""
        address = self._address(key)
        upload = self._retry("write", key, lambda s3: s3.create_multipart_upload(**address))["UploadId"]
        size = max(PART_BYTES, -(-len(view) // _MAX_PARTS))

        def send(start: int) -> "CompletedPartTypeDef":
            number, part = start // size + 1, view[start : start + size]
            answer = self._retry(
                "write", key, lambda s3: self._upload(s3.upload_part, key, part, UploadId=upload, PartNumber=number)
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
                self._abort(key, upload, self._connect().client)
            raise

    def _upload(self, send: Callable[..., T], key: str, view: memoryview, **options: object) -> T:
        """Send bytes with their MD5, the one checksum that nearly every store verifies."""
        if self._takes_checksums:
            checksum = base64.b64encode(hashlib.md5(view, usedforsecurity=False).digest()).decode()
            try:
                return send(**self._address(key), Body=_reader(view), ContentMD5=checksum, **options)
            except boto_errors.ClientError as error:
                if _code(error) != "NotImplemented":
                    raise
        answer = send(**self._address(key), Body=_reader(view), **options)
        self._takes_checksums = False
        return answer

    def _delete(self, key: str, s3: "S3Client") -> None:
        # S3 answers that it has deleted a missing key, and GCS that there is none.
        with contextlib.suppress(s3.exceptions.NoSuchKey):
            s3.delete_object(**self._address(key))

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

    def _connect(self) -> _Connection:
        with self._lock:
            if self._connection is None:
                session = shared_session()
                is_fresh = not session.is_used
                self._connection = _Connection(session.client(self._stall_seconds), session, is_fresh)
            return self._connection

    def _retry(self, action: str, key: str, request: "Callable[[S3Client], T]") -> T:
        deadline, pause, has_renewed = None, 0.1, False
        while True:
            connection = None
            try:
                connection = self._connect()
                answer = request(connection.client)
            except (*_FAILURES, RuntimeError) as caught:
                error = _as_boto_error(caught)
                if connection and _is_about_credentials(error):
                    # A new session reads the credentials again, which may have been rotated.
                    connection.session.is_refused, self._connection = True, None
                    if not (connection.is_fresh or has_renewed):
                        has_renewed = True
                        continue
                deadline = deadline or time.monotonic() + self._retry_seconds
                if not self._may_pass(error) or time.monotonic() + pause > deadline:
                    raise self._explain(error, action, key) from None
                log.warning("Retrying to %s %s/%s: %s", action, self.url, key, _describe(error))
                time.sleep(pause * (0.5 + random.SystemRandom().random() / 2))
                pause = min(2 * pause, 5.0)
            else:
                self.has_answered = True
                return answer

    def _may_pass(self, error: Exception) -> bool:
        code = _code(error)
        if _is_about_credentials(error):
            # Credentials that never worked are a mistake; ones that stop working may be renewed.
            return self.has_answered
        if isinstance(error, boto_errors.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            is_throttled = status == 429 or bool(_THROTTLED.search(code))
            return is_throttled or code in (*_TRANSIENT, _DAMAGED_ON_ITS_WAY) or (status >= 500 and status != 501)
        return not isinstance(error, boto_errors.ParamValidationError)

    def _explain(self, error: Exception, action: str, key: str) -> Exception:
        code, failed = _code(error), f"Cannot {action} {self.url}/{key}"
        if action == "read" and code in ("NoSuchKey", "404"):
            self.has_answered = True
            return MissingKeyError(f"{self.url}/{key} does not exist.")
        if code in ("NoSuchBucket", "InvalidBucketName") or isinstance(error, boto_errors.ParamValidationError):
            return StoreAccessError(f"There is no bucket {self._bucket!r}. Create it, or check {endpoint_variable()}.")
        if isinstance(error, _NO_CREDENTIALS):
            return NoAccessError(
                f"{failed}: no S3 credentials found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        if code in _EXPIRED | _REFUSED:
            return (NoAccessError if code == "AccessDenied" else StoreAccessError)(
                f"{failed}: the store refused the credentials ({code}). Check or renew them, and the bucket's policy."
            )
        if code.startswith("KMS.") and not _THROTTLED.search(code):
            return StoreError(f"{failed}: {_describe(error)}. Check that the bucket's KMS key exists and is enabled.")
        return StoreError(f"{failed}: {_describe(error)}. Check that the store is up, and {endpoint_variable()}.")


def _as_boto_error(error: Exception) -> Exception:
    """botocore raises a plain RuntimeError when credentials that it has just refreshed have expired too."""
    if isinstance(error, _FAILURES):
        return error
    if "still expired" not in str(error):
        raise error
    return boto_errors.ClientError({"Error": {"Code": "ExpiredToken"}}, "RefreshCredentials")


def _is_about_credentials(error: Exception) -> bool:
    return _code(error) in _EXPIRED | _REFUSED or isinstance(error, _NO_CREDENTIALS)


def _code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, boto_errors.ClientError) else ""


def _describe(error: Exception) -> str:
    """Name only the kind of failure, because a store's own message may quote a key id or a token."""
    return f"the store answered {_code(error)}" if _code(error) else type(error).__name__


def _reader(view: memoryview) -> Any:
    """A file over memory. `io.BytesIO` would first copy all of it."""
    return RangeFile(len(view), lambda start, length: bytes(view[start : start + length]))
