"""A stand-in for Google Cloud Storage: a rule that makes the real S3 server behind the proxy differ as GCS does.

It follows Google's documentation of its XML API, and public reports of what the service answers.
"""

import hashlib
import hmac
import re
from urllib.parse import unquote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support import minio
from tests.support.proxy import refusal

ACCESS_KEY, SECRET_KEY = "GOOG1E" + "A" * 55, "test-hmac-secret"
_AUTHORIZATION = re.compile(r"(AWS4|GOOG4)-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)")


def _is_signed(exchange, headers):
    """botocore builds the canonical request, which is the same for both kinds of signature."""
    kind, key, scope, names, signature = _AUTHORIZATION.fullmatch(headers["authorization"]).groups()
    vendor = {"AWS4": "amz", "GOOG4": "goog"}[kind]
    signed = {name: headers[name] for name in names.split(";")}
    must_be_signed = {"host", *(name for name in headers if name.startswith(f"x-{vendor}-"))}
    request = AWSRequest(exchange.method, f"http://{headers['host']}{exchange.path}", signed)
    *canonical, _ = S3SigV4Auth(Credentials("", ""), "s3", "auto").canonical_request(request).split("\n")
    digest = hashlib.sha256("\n".join([*canonical, headers[f"x-{vendor}-content-sha256"]]).encode()).hexdigest()
    expected = (kind + SECRET_KEY).encode()
    for part in (*scope.split("/"), f"{kind}-HMAC-SHA256\n{headers[f'x-{vendor}-date']}\n{scope}\n{digest}"):
        expected = hmac.new(expected, part.encode(), hashlib.sha256).digest()
    service = {"AWS4": "/s3/aws4_request", "GOOG4": "/storage/goog4_request"}[kind]
    return (
        (key, signature) == (ACCESS_KEY, expected.hex()) and scope.endswith(service) and must_be_signed <= set(signed)
    )


def as_gcs(server):
    """The rule for a proxy in front of `server`."""
    client = server.client()

    def is_missing(path):
        bucket, key = path[1:].split("/", 1)
        listed = client.list_objects_v2(Bucket=bucket, Prefix=key).get("Contents", ())
        return key not in [item["Key"] for item in listed]

    def rule(exchange):
        headers = {name.lower(): value for name, value in exchange.headers.items()}
        if all(any(name.startswith(vendor) for name in headers) for vendor in ("x-amz-", "x-goog-")):
            return refusal(400, "ExcessHeaderValues")
        if not _is_signed(exchange, headers) or any("checksum" in name or "trailer" in name for name in headers):
            return refusal(403, "SignatureDoesNotMatch")
        if exchange.method == "DELETE" and "?" not in exchange.path and is_missing(unquote(exchange.path)):
            return refusal(404, "NoSuchKey")

        kept = {name: headers[name] for name in ("content-length", "content-md5", "range") if name in headers}
        if headers.get("x-goog-if-generation-match") == "0":
            kept["If-None-Match"] = "*"
        request = AWSRequest(exchange.method, server.endpoint + exchange.path, kept, exchange.body)
        S3SigV4Auth(Credentials(minio.ACCESS_KEY, minio.SECRET_KEY), "s3", "us-east-1").add_auth(request)
        exchange.headers = dict(request.headers)
        return None

    return rule
