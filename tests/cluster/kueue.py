"""A stand-in for Kueue v0.19 as it is installed by default, with one queue and one flavor.

It keeps Kueue's rules for which kinds it manages, partial admission, a flavor's tolerations, `waitForPodsReady` and a
Workload's `active`. Its quota is a number of pods, and it has no pre-emption, priority or back-off. It acts only when
a test calls `reconcile`. Its webhook is in `webhooks.py`.
"""

from tests.cluster.api import owner_of

GROUP = "kueue.x-k8s.io"
QUEUE, LEAST, RESIZES = (
    f"{GROUP}/{name}" for name in ("queue-name", "job-min-parallelism", "job-completions-equal-parallelism")
)
MANAGER = f"{GROUP}/manager"
INTEGRATIONS = {"jobs": "Job", "trainjobs": "TrainJob"}
RESOURCES = ("cpu", "memory")
FLAVOR_TOLERATION = {"key": "reserved", "operator": "Exists", "effect": "NoSchedule"}

_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
_SCOPES = {"Workload": "Namespaced", "LocalQueue": "Namespaced", "ClusterQueue": "Cluster", "ResourceFlavor": "Cluster"}
CRDS = [
    {
        "metadata": {"name": f"{kind.lower()}s.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": _ANYTHING}],
        },
    }
    for kind, scope in _SCOPES.items()
]


def condition(kind, status, reason, message=""):
    return {"type": kind, "status": str(status), "reason": reason, "message": message}


def requested(job):
    """Of a Job. A TrainJob's pods are in its runtime, which the stand-in does not read."""
    containers = job["spec"].get("template", {}).get("spec", {}).get("containers", ())
    return {name for container in containers for name in container["resources"]["requests"]}


class Kueue:
    def __init__(self, api, namespace, pods):
        self.api, self.namespace, self.pods = api, namespace, pods
        quotas = [{"name": name, "nominalQuota": "1Pi"} for name in RESOURCES]
        groups = [{"flavors": [{"name": namespace, "resources": quotas}]}]
        self.create("ResourceFlavor", {"name": namespace}, {"tolerations": [FLAVOR_TOLERATION]})
        self.create("ClusterQueue", {"name": namespace}, {"resourceGroups": groups})
        self.create("LocalQueue", {"name": "shared"}, {"clusterQueue": namespace})

    def create(self, kind, metadata, spec):
        body = {"apiVersion": f"{GROUP}/v1beta2", "kind": kind, "metadata": metadata, "spec": spec}
        return self.api.create(f"{kind.lower()}s", self.namespace if _SCOPES[kind] == "Namespaced" else None, body)

    @property
    def used(self):
        return sum(each.get("status", {}).get("admitted", 0) for each in self.api.list("workloads", self.namespace))

    def reconcile(self, is_late=False):
        """With `is_late`, the time that `waitForPodsReady` allows has passed."""
        for plural, kind in INTEGRATIONS.items():
            for listed in self.api.list(plural, self.namespace, QUEUE):
                self.tend(plural, self.api.get(plural, self.namespace, listed["metadata"]["name"]), kind, is_late)

    def tend(self, plural, job, kind, is_late):
        metadata, spec = job["metadata"], job["spec"]
        name, size = f"{kind.lower()}-{metadata['name']}", spec.get("parallelism") or spec["trainer"]["numNodes"]
        workload = self.api.get("workloads", self.namespace, name)
        workload = workload or self.create(
            "Workload", {"name": name, "ownerReferences": [owner_of(job)]}, {"active": True}
        )
        admitted, is_active = workload.get("status", {}).get("admitted", 0), workload["spec"]["active"]

        def record(pods, *conditions, **fields):
            change = {"spec": fields, "status": {"admitted": pods, "conditions": conditions}}
            self.api.patch("workloads", self.namespace, name, change)

        def change(fields):
            self.api.patch(plural, self.namespace, metadata["name"], {"spec": fields})

        def resized(count):
            if LEAST not in metadata["annotations"]:
                return {}
            return {"parallelism": count} | ({"completions": count} if metadata["annotations"].get(RESIZES) else {})

        if admitted:
            if not is_active or (is_late and self.ready(metadata["name"]) < admitted):
                change({"suspend": True})
                change(resized(workload["spec"]["count"]))
                record(0, condition("Evicted", True, "PodsReadyTimeout" if is_active else "Deactivated"))
        elif not self.api.get("localqueues", self.namespace, queue := metadata["labels"][QUEUE]):
            record(0, condition("QuotaReserved", False, "Inadmissible", f"LocalQueue {queue} doesn't exist"))
        elif unknown := requested(job) - set(RESOURCES):
            record(0, condition("QuotaReserved", False, "Pending", f"resource {unknown} unavailable in ClusterQueue"))
        elif (count := min(size, self.pods - self.used)) < (least := int(metadata["annotations"].get(LEAST, size))):
            record(0, condition("QuotaReserved", False, "Pending", f"{least - count} more needed"))
        elif is_active:
            change(self.tolerating(job) | resized(count))
            change({"suspend": False})
            record(count, condition("QuotaReserved", True, "QuotaReserved"), count=size)

    def ready(self, job):
        pods = self.api.list("pods", self.namespace, f"genk8s.io/job={job},genk8s.io/role=worker")
        return sum(pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"] for pod in pods)

    def tolerating(self, job):
        """A Job's tolerations are added to. A TrainJob gets the flavor's alone, in Kueue's own runtime patch."""
        if job["kind"] == "Job":
            own = job["spec"]["template"]["spec"]["tolerations"]
            return (
                {} if FLAVOR_TOLERATION in own else {"template": {"spec": {"tolerations": [*own, FLAVOR_TOLERATION]}}}
            )
        nodes = {"name": "node", "template": {"spec": {"template": {"spec": {"tolerations": [FLAVOR_TOLERATION]}}}}}
        patches = job["spec"]["runtimePatches"]
        own = next(patch for patch in patches if patch["manager"] == MANAGER)
        own["trainingRuntimeSpec"]["template"]["spec"] = {"replicatedJobs": [nodes]}
        return {"runtimePatches": patches}
