"""What the cluster, if there is one, knows of where runs lie and which of them jobs use."""

from genk8s.cluster import labels
from genk8s.cluster.client import CONFIG_MAP, Cluster, KubeObject, NoClusterError
from genk8s.cluster.lookup import workloads

_SECONDS = 5.0


def platform_bucket(namespace: str | None, context: str | None) -> str | None:
    """None without a kubeconfig or a platform. Raises `UserError` if the cluster is silent or refuses."""
    cluster = _cluster(namespace, context)
    defaults = cluster.get(CONFIG_MAP, labels.DEFAULTS_CONFIG_MAP) if cluster else None
    return (defaults or {}).get("data", {}).get("bucket") or None


def all_workloads(namespace: str | None, context: str | None) -> list[KubeObject]:
    """Empty without a kubeconfig. Raises `UserError` if the cluster is silent or refuses."""
    cluster = _cluster(namespace, context)
    return workloads(cluster) if cluster else []


def _cluster(namespace: str | None, context: str | None) -> Cluster | None:
    try:
        return Cluster(namespace, context, _SECONDS)
    except NoClusterError:
        if namespace or context:
            raise
        return None
