"""A real S3 server."""

import contextlib
import dataclasses
import os
import urllib.request
import uuid

import boto3

from tests.support.programs import free_port, program, running, wait_for

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"


@dataclasses.dataclass
class Minio:
    endpoint: str

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def client(self):
        return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client("s3", endpoint_url=self.endpoint)

    def unfinished_uploads(self, url):
        """MinIO matches no prefix, and lists those of all its buckets, so give each test a prefix of its own."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        uploads = self.client().list_multipart_uploads(Bucket=bucket).get("Uploads", [])
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(prefix)]

    def new_bucket(self):
        """Make an empty bucket and return its s3:// URL."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"


@contextlib.contextmanager
def start_minio(folder, host="127.0.0.1"):
    address = f"{host}:{free_port(host)}"
    environment = os.environ | {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [program("minio"), "server", "--address", address, "--certs-dir", folder / "certs", folder / "data"]

    def is_ready():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=5):
            return True
        return False

    with running(command, folder / "minio.log", env=environment):
        wait_for(is_ready, "MinIO")
        yield Minio(f"http://{address}")
