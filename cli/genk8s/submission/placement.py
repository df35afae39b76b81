"""Where and as whom a job runs: the options of the TorchX scheduler."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, List  # noqa: UP035  (TorchX compares option types with typing's.)

from genk8s.cluster.client import WORKLOADS
from genk8s.submission import flag_parsing
from genk8s.submission.defaults import Defaults
from genk8s.submission.patch import read_patch
from genk8s_trainers.errors import unknown

ROUTES = ("torchx", "helm")
_TEXTS = List[str]  # noqa: UP006

OPTIONS: dict[str, tuple[Any, str]] = {
    "namespace": (str, "By default the kubeconfig's."),
    "context": (str, "A context of the kubeconfig."),
    "kind": (str, "pytorchjob, job (needs no operator) or trainjob. By default the platform's, or in a queue job."),
    "via": (str, "torchx creates the objects itself; helm installs them as a release of the job chart."),
    "secrets": (_TEXTS, "A Secret whose keys become environment variables, in addition to the platform's."),
    "service_account": (str, "By default the platform's."),
    "pull_secrets": (_TEXTS, "A Secret for pulling the image."),
    "node_selector": (_TEXTS, "A label that the workers' nodes must have."),
    "tolerations": (_TEXTS, "A taint that the workers tolerate."),
    "spot": (bool, "Tolerate the taints that clouds put on spot nodes."),
    "queue": (str, "A Kueue LocalQueue. By default the platform's."),
    "after": (_TEXTS, "Start when this job has finished, and fail if it does not."),
    "patience": (int, "Seconds below MIN after which it frees its nodes for as long; 0 is never. With GPUs 1800."),
    "priority": (str, "In a queue a WorkloadPriorityClass, otherwise a PriorityClass."),
    "resources": (_TEXTS, "A further resource of each pod, such as an RDMA device or huge pages."),
    "ipc_lock": (bool, "Let the workers lock memory, as RDMA needs. Only a privileged namespace allows it."),
    "no_rdma": (bool, "Do without the RDMA devices that the platform gives to a job with GPUs on several nodes."),
    "pod_patch": (str, "A YAML file merged over the workers' pod template."),
    "skip_checks": (bool, "Do not check the cluster and the store first."),
}


@dataclasses.dataclass(frozen=True)
class Placement:
    """The job's own choices. The pods add the platform's `Defaults` to them."""

    kind: str
    secrets: list[str]
    service_account: str
    pull_secrets: list[str]
    node_selector: dict[str, str]
    tolerations: list[dict[str, Any]]
    spot: bool
    queue: str
    after: list[str]
    patience: int | None
    priority: str
    resources: dict[str, str]
    ipc_lock: bool
    no_rdma: bool
    pod_patch: dict[str, Any]

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Placement":
        given = {name: value for name, value in options.items() if value}
        for name, choices in (("kind", WORKLOADS), ("via", ROUTES)):
            if name in given and given[name] not in choices:
                raise unknown(f"--{name}", given[name], choices)
        account, queue, priority = (given.get(name, "") for name in ("service_account", "queue", "priority"))
        return cls(
            kind=given.get("kind", ""),
            secrets=[flag_parsing.object_name(name, "--secret") for name in given.get("secrets", ())],
            service_account=account and flag_parsing.object_name(account, "--service-account"),
            pull_secrets=[flag_parsing.object_name(name, "--pull-secret") for name in given.get("pull_secrets", ())],
            node_selector=flag_parsing.node_selector(given.get("node_selector", ())),
            tolerations=[flag_parsing.toleration(taint) for taint in given.get("tolerations", ())],
            spot="spot" in given,
            queue=queue and flag_parsing.label_value(queue, "--queue"),
            after=list(given.get("after", ())),
            patience=options.get("patience") and flag_parsing.at_least(0, options["patience"], "--patience"),
            priority=priority and flag_parsing.label_value(priority, "--priority"),
            resources=flag_parsing.resources(given.get("resources", ())),
            ipc_lock="ipc_lock" in given,
            no_rdma="no_rdma" in given,
            pod_patch=read_patch(Path(given["pod_patch"])) if "pod_patch" in given else {},
        )

    def completed(self, defaults: Defaults) -> "Placement":
        return dataclasses.replace(
            self,
            # Of the three kinds Kueue admits only a Job below its full size, and by default no PyTorchJob at all.
            kind=self.kind or ("job" if self.queue or defaults.queue else defaults.kind or "pytorchjob"),
            queue=self.queue or defaults.queue,
            service_account=self.service_account or defaults.service_account,
        )
