import uuid

import pytest


@pytest.fixture
def out(proxy, bucket):
    """A run in the real S3 server, behind the proxy."""
    return f"{bucket}/runs/{uuid.uuid4().hex[:8]}"
