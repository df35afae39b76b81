"""Reading Kueue's objects, in whichever version the cluster serves."""

import contextlib

from genk8s.cluster.client import Cluster, KubeObject, RefusedError, Resource

_FRAMEWORKS = {"pytorchjob": "kubeflow.org/pytorchjob", "job": "batch/job", "trainjob": "trainer.kubeflow.org/trainjob"}


def _versions(kind: str, namespaced: bool = True) -> list[Resource]:
    return [Resource(f"kueue.x-k8s.io/{one}", kind, f"{kind.lower()}s", namespaced) for one in ("v1beta2", "v1beta1")]


LOCAL_QUEUES = _versions("LocalQueue")


def find_workloads(cluster: Cluster) -> list[KubeObject]:
    return next(filter(None, map(cluster.find, _versions("Workload"))), [])


def cluster_queue_of(cluster: Cluster, queue: str) -> KubeObject | None:
    """The ClusterQueue behind a LocalQueue."""
    local = _get(cluster, LOCAL_QUEUES, queue)
    return local and _get(cluster, _versions("ClusterQueue", False), local["spec"]["clusterQueue"])


def quotas_of(shared: KubeObject, resource: str) -> list[KubeObject]:
    """What each flavor of a ClusterQueue offers of the resource."""
    flavors = (flavor for group in shared["spec"].get("resourceGroups", ()) for flavor in group["flavors"])
    return [quota for flavor in flavors for quota in flavor["resources"] if quota["name"] == resource]


def has_quota(cluster: Cluster, queue: str, resource: str) -> bool:
    """False also if the ClusterQueue may not be read."""
    with contextlib.suppress(RefusedError):
        shared = cluster_queue_of(cluster, queue)
        return bool(shared and quotas_of(shared, resource))
    return False


def flavor_tolerations(cluster: Cluster, queue: str) -> list[KubeObject]:
    """The tolerations of all the flavors that a LocalQueue may give a job."""
    groups = (cluster_queue_of(cluster, queue) or {}).get("spec", {}).get("resourceGroups", ())
    names = (flavor["name"] for group in groups for flavor in group["flavors"])
    flavors = filter(None, (_get(cluster, _versions("ResourceFlavor", False), name) for name in names))
    return [toleration for flavor in flavors for toleration in flavor.get("spec", {}).get("tolerations", ())]


def how_to_enable(kind: str) -> str:
    """What to do about a Kueue that ignores jobs of this kind."""
    own = "Ask" if kind == "job" else "Submit with --kind job, or ask"
    return (
        f"{own} the administrator whether Kueue runs and lists {_FRAMEWORKS[kind]} under integrations.frameworks: "
        "`kubectl edit configmap kueue-manager-config --namespace kueue-system`, and then restart Kueue."
    )


def _get(cluster: Cluster, versions: list[Resource], name: str) -> KubeObject | None:
    return next(filter(None, (cluster.get(resource, name) for resource in versions)), None)
