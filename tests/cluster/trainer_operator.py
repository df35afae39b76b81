"""A stand-in for Kubeflow Trainer v2.3 and JobSet: a TrainJob and its TrainingRuntime become one Indexed Job.

It keeps their rules for names, injected variables, suspension and outcome, and for the tolerations of runtime patches.
It makes no JobSet and no Service. Its webhook is in `webhooks.py`.
"""

from tests.cluster.api import RefusedError, owner_of
from tests.cluster.pytorch_operator import now, report


class TrainJob:
    def __init__(self, api, manifest):
        self.api, self.manifest, self.spec = api, manifest, manifest["spec"]
        self.name, self.namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        self.job_name = f"{self.name}-node-0"

    def reconcile(self):
        try:
            job = self.api.get("jobs", self.namespace, self.job_name) or self.create()
        except RefusedError as refusal:
            message = f"TrainJob resources reconciliation failed: {refusal}"
            report(self.api, self.manifest, "Warning", "TrainJobResourcesCreationFailed", message, "refused")
            return
        if job["spec"]["suspend"] != self.spec["suspend"]:
            if job["spec"]["suspend"] and (patched := self.patched()):
                self.api.patch("jobs", self.namespace, self.job_name, {"spec": {"template": {"spec": patched}}})
            self.api.patch("jobs", self.namespace, self.job_name, {"spec": {"suspend": self.spec["suspend"]}})
        held = [condition for condition in job["status"].get("conditions", []) if condition["status"] == "True"]
        conditions = [
            {"type": kind, "status": "True", "reason": kind, "message": condition.get("message", "")}
            | {"lastTransitionTime": condition.get("lastTransitionTime") or now()}
            for condition in held
            if (kind := condition["type"]) in ("Suspended", "Complete", "Failed")
        ]
        counts = {key: job["status"].get(key, 0) for key in ("active", "ready", "succeeded", "failed")}
        counts = {key: min(count, 1) for key, count in counts.items()} | {"suspended": int(job["spec"]["suspend"])}
        status = {"conditions": conditions, "jobsStatus": [{"name": "node"} | counts]}
        if status != self.manifest.get("status"):
            self.api.patch("trainjobs", self.namespace, f"{self.name}/status", {"status": status})

    def patched(self):
        """What the runtime patches set in the pods' spec. Lists are atomic, so the last patch's replaces all others."""
        fields = {}
        for patch in self.spec.get("runtimePatches", ()):
            for replicated in patch["trainingRuntimeSpec"]["template"]["spec"].get("replicatedJobs", ()):
                fields |= replicated["template"]["spec"]["template"]["spec"]
        return fields

    def create(self):
        runtime = self.api.get("trainingruntimes", self.namespace, self.spec["runtimeRef"]["name"])
        (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
        spec, trainer = replicated["template"]["spec"], self.spec["trainer"]
        spec["template"]["spec"] |= self.patched()
        variables = {
            "PET_NNODES": trainer["numNodes"],
            "PET_NPROC_PER_NODE": trainer["numProcPerNode"],
            "PET_MASTER_ADDR": f"{self.job_name}-0.{self.name}",
            "PET_MASTER_PORT": 29500,
        }
        container = next(one for one in spec["template"]["spec"]["containers"] if one["name"] == "node")
        container.setdefault("env", []).extend({"name": name, "value": str(value)} for name, value in variables.items())
        spec |= {
            "parallelism": trainer["numNodes"],
            "completions": trainer["numNodes"],
            "suspend": self.spec["suspend"],
        }
        metadata = {"name": self.job_name, "ownerReferences": [owner_of(self.manifest)]}
        return self.api.create("jobs", self.namespace, {"metadata": metadata, "spec": spec})
