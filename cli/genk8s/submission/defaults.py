"""What the platform chart publishes for a namespace."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from genk8s.cluster.client import CONFIG_MAP, Cluster
from genk8s.cluster.labels import DEFAULTS_CONFIG_MAP
from genk8s.cluster.queues import has_quota
from genk8s_trainers import __version__
from genk8s_trainers.errors import UserError

INSTALL_HINT = "ask the administrator to install charts/genk8s"
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
"""The first wins. The second also redirects STS, and so would break a pod's cloud identity."""


def camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(word.title() for word in others)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The ConfigMap has these fields in camelCase, as JSON where they are not text."""

    bucket: str = ""
    endpoint: str = ""
    region: str = ""
    image_registry: str = ""
    image_tag: str = ""
    secret: str = ""
    service_account: str = ""
    supervisor_account: str = ""
    kind: str = ""
    queue: str = ""
    pull_secrets: list[str] = dataclasses.field(default_factory=list)
    node_selector: dict[str, str] = dataclasses.field(default_factory=dict)
    tolerations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rendezvous_node_selector: dict[str, str] = dataclasses.field(default_factory=dict)
    rendezvous_tolerations: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rdma_resources: dict[str, str] = dataclasses.field(default_factory=dict)
    rdma_ipc_lock: bool = True
    request_disk: bool = True
    openshift: bool = False
    network_policy: bool = True
    scrape_annotations: bool = False
    autoscaling: bool = False

    @classmethod
    def read(cls, cluster: Cluster) -> "Defaults | None":
        """Return the defaults, or None if the platform is not installed. Keys that a newer chart added are ignored."""
        config_map = cluster.get(CONFIG_MAP, DEFAULTS_CONFIG_MAP)
        if config_map is None:
            return None
        values = dataclasses.asdict(cls())
        for name, unset in values.items():
            if text := config_map.get("data", {}).get(camel_case(name)):
                values[name] = _decode(camel_case(name), text, type(unset))
        return cls(**values)

    def image(self, family: str) -> str:
        return f"{self.image_registry.rstrip('/')}/genk8s-{family}:{self.image_tag or __version__}"

    def environment(self) -> dict[str, str]:
        variables = {"GENK8S_BUCKET": self.bucket, "AWS_DEFAULT_REGION": self.region}
        return {name: value for name, value in variables.items() if value}

    def endpoint_for(self, env: Mapping[str, str]) -> str:
        """The S3 server of pods that are given these variables."""
        return next((env[name] for name in ENDPOINT_VARIABLES if name in env), self.endpoint)


def fitted_to_queue(cluster: Cluster, defaults: Defaults, queue: str) -> Defaults:
    """Kueue admits no pod that requests a resource without a quota, and few queues have one of disk."""
    if queue and not has_quota(cluster, queue, "ephemeral-storage"):
        return dataclasses.replace(defaults, request_disk=False)
    return defaults


def _decode(key: str, text: str, kind: type) -> Any:
    try:
        value = text if kind is str else json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise UserError(f"{key} in the ConfigMap {DEFAULTS_CONFIG_MAP} is damaged. Upgrade the chart to restore it.")
    return value
