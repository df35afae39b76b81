"""Creating all of a job's objects, or none."""

import contextlib
from collections.abc import Iterator

from genk8s.cluster import labels
from genk8s.cluster.client import TRAINING_RUNTIME, Cluster, KubeObject, RefusedError, resource_of
from genk8s_trainers.errors import Genk8sError


def create(cluster: Cluster, objects: list[KubeObject]) -> None:
    """The workload, which is the first object, is made last: no GPU is held until all that it needs is there."""
    workload, *parts = objects
    tried: list[KubeObject] = []
    with removing_on_failure(cluster, tried):
        for manifest in (*parts, workload):
            tried.append(manifest)
            try:
                made = cluster.create(manifest)
            except RefusedError:
                tried.pop()
                raise
        # The workload owns the other objects, so that `kubectl delete` on it leaves nothing behind either. A
        # runtime is the exception: a foreground deletion would take it first, and its TrainJob could then never go.
        owner = {key: made[key] for key in ("apiVersion", "kind")}
        owner |= {key: made["metadata"][key] for key in ("name", "uid")}
        for part in (part for part in parts if resource_of(part) != TRAINING_RUNTIME):
            cluster.patch(resource_of(part), part["metadata"]["name"], {"metadata": {"ownerReferences": [owner]}})


@contextlib.contextmanager
def removing_on_failure(cluster: Cluster, objects: list[KubeObject]) -> Iterator[None]:
    """Delete `objects` if the block fails for any reason, including Ctrl-C and a lost response.

    An object of the same name from another submission is left alone.
    """
    try:
        yield
    except BaseException as failure:
        left = []
        for manifest in reversed(objects):
            resource, name = resource_of(manifest), manifest["metadata"]["name"]
            try:
                present = cluster.get(resource, name)
                if present and _job_id(present) == _job_id(manifest):
                    cluster.delete(resource, name)
            except Genk8sError:
                left.append(f"{resource.kind} {name}")
        if left and isinstance(failure, Genk8sError):
            job = objects[0]["metadata"]["labels"][labels.JOB]
            failure.args = (f"{failure}\n{', '.join(left)} may be left. Remove it with `genk8s cancel {job}`.",)
        raise


def _job_id(manifest: KubeObject) -> object:
    return manifest["metadata"].get("annotations", {}).get(labels.JOB_ID)
