"""Conditional writes on Google Cloud Storage, which serves every other request as S3 does.

GCS ignores `If-None-Match` on a write, and has a header of its own instead. It refuses that header beside the `x-amz-`
ones of an AWS signature, so such a write is signed in Google's way, with the same keys.
"""

import datetime
import hashlib
import hmac
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from botocore.awsrequest import AWSPreparedRequest
    from botocore.credentials import Credentials

_ALGORITHM = "GOOG4-HMAC-SHA256"
# The key tells GCS from other stores better than the endpoint does, which may be a private one of any name.
_GOOGLE_KEY = re.compile(r"GOOG[0-9A-Z]{16,}")


def translate_condition(credentials: "Credentials", request: "AWSPreparedRequest", **_: Any) -> None:
    """Rewrite a signed PutObject if it is conditional, and its key is one of Google's HMAC keys."""
    headers: Any = request.headers
    if "If-None-Match" not in headers:
        return
    keys = credentials.get_frozen_credentials()
    if not _GOOGLE_KEY.fullmatch(keys.access_key or ""):
        return
    for name in [name for name in headers if name.lower().startswith(("x-amz-", "if-none-match"))]:
        del headers[name]

    url, now = urlsplit(request.url), datetime.datetime.now(datetime.UTC)
    signed = {
        "host": url.netloc,
        "x-goog-content-sha256": "UNSIGNED-PAYLOAD",
        "x-goog-date": f"{now:%Y%m%dT%H%M%SZ}",
        "x-goog-if-generation-match": "0",
    }
    names, lines = ";".join(signed), [f"{name}:{value}" for name, value in signed.items()]
    canonical = "\n".join(["PUT", url.path, url.query, *lines, "", names, signed["x-goog-content-sha256"]])
    scope = f"{now:%Y%m%d}/auto/storage/goog4_request"
    text = "\n".join([_ALGORITHM, signed["x-goog-date"], scope, hashlib.sha256(canonical.encode()).hexdigest()])
    digest = f"GOOG4{keys.secret_key}".encode()
    for part in (*scope.split("/"), text):
        digest = hmac.digest(digest, part.encode(), "sha256")
    proof = f"Credential={keys.access_key}/{scope}, SignedHeaders={names}, Signature={digest.hex()}"
    headers.update(signed | {"Authorization": f"{_ALGORITHM} {proof}"})
