"""Look up a job's workload and run by the job's name."""

import contextlib
from pathlib import Path

from genk8s.cluster import labels
from genk8s.cluster.client import CONFIG_MAP, WORKLOADS, Cluster, KubeObject, NoClusterError, RefusedError
from genk8s_trainers.errors import Genk8sError, UserError

_LOOKUP_SECONDS = 5.0


def workloads(cluster: Cluster, name: str | None = None) -> list[KubeObject]:
    """The PyTorchJob, Job or TrainJob of each job, or of the one with this name."""
    found: list[KubeObject] = []
    refusals = []
    for resource in WORKLOADS.values():
        try:
            found += cluster.find(resource, labels.selector(name, labels.WORKER))
        except RefusedError as error:
            # A role may leave out the kinds that a site does not use.
            refusals.append(error)
    if len(refusals) == len(WORKLOADS):
        raise refusals[0]
    # The Job that a TrainJob makes carries the labels too, under another name.
    return [item for item in found if item["metadata"]["name"] == item["metadata"]["labels"][labels.JOB]]


def find_run(location: str, namespace: str | None = None, context: str | None = None) -> str:
    """The run that a job's name stands for. A URL or a path is returned as it is, without asking a cluster."""
    if not labels.is_job_name(location) or Path(location).exists():
        return location
    try:
        cluster = Cluster(namespace, context, _LOOKUP_SECONDS)
    except NoClusterError:
        return location
    try:
        for workload in workloads(cluster, location):
            if run := workload["metadata"].get("annotations", {}).get(labels.RUN):
                return str(run)
            raise UserError(f"The job {location} trains no run. Give the run's folder or URL.")
        defaults = cluster.get(CONFIG_MAP, labels.DEFAULTS_CONFIG_MAP) or {}
    except (NoClusterError, RefusedError) as error:
        raise UserError(
            f"There is no folder {location}, and no job of that name could be looked up.\n{error}"
        ) from None
    # A cancelled job is gone from the cluster, but its run may still be at the default location for its name.
    bucket = defaults.get("data", {}).get("bucket")
    return default_run(bucket, location) if bucket else location


def default_run(bucket: str, name: str) -> str:
    return f"{bucket.rstrip('/')}/runs/{name}"


def job_names(namespace: str | None, context: str | None) -> list[str]:
    """List job names for shell completion. Errors are ignored, because completion has nowhere to show them."""
    with contextlib.suppress(Genk8sError):
        return sorted(item["metadata"]["name"] for item in workloads(Cluster(namespace, context, _LOOKUP_SECONDS)))
    return []
