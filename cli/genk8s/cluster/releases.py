"""Helm's records of a job that was installed from the job chart."""

import base64
import contextlib
import gzip
import json
import zlib

from genk8s.cluster.client import CONFIG_MAP, SECRET, Cluster, KubeObject, RefusedError

JOB_CHART = "genk8s-job"


def forget_release(cluster: Cluster, name: str, job_id: str | None = None) -> None:
    """Remove the records, so that the name can be installed again. Those of any other chart are left alone."""
    for resource in (SECRET, CONFIG_MAP):
        # Helm keeps its records in either Secrets or ConfigMaps, and the user may have access to only one kind.
        with contextlib.suppress(RefusedError):
            for record in cluster.find(resource, f"owner=helm,name={name}"):
                release = _decode(record)
                is_job = release.get("chart", {}).get("metadata", {}).get("name") == JOB_CHART
                if is_job and job_id in (None, (release.get("config") or {}).get("jobId")):
                    cluster.delete(resource, record["metadata"]["name"])


def _decode(record: KubeObject) -> KubeObject:
    try:
        text = record["data"]["release"]
        packed = base64.b64decode(base64.b64decode(text) if record["kind"] == SECRET.kind else text)
        release: KubeObject = json.loads(gzip.decompress(packed))
    except (KeyError, ValueError, OSError, EOFError, zlib.error):
        return {}
    return release
