"""A stand-in for the Kubeflow training operator v1.9, for PyTorchJobs that have only Workers.

It keeps the operator's rules for pods, Services, injected variables, restarts, scaling, suspension and outcome.
It has no Master, gang scheduling, autoscaler, deadline or webhook.
"""

import copy
import time

from tests.cluster.api import RefusedError, owner_of

PREFIX = "training.kubeflow.org/"
OWN = {PREFIX + "operator-name": "pytorchjob-controller"}
DEFAULT_PORT = 23456


def selector(labels):
    return ",".join(f"{key}={value}" for key, value in labels.items())


class PyTorchJob:
    def __init__(self, api, manifest):
        self.api, self.manifest, self.spec = api, manifest, manifest["spec"]
        self.name, self.namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        assert set(self.spec["pytorchReplicaSpecs"]) == {"Worker"}, "The stand-in runs only Workers."
        self.worker = self.spec["pytorchReplicaSpecs"]["Worker"]
        self.replicas = self.worker.get("replicas", 1)
        self.restart_policy = self.worker.get("restartPolicy", "OnFailure")
        self.run_policy = self.spec.get("runPolicy", {})
        self.labels = OWN | {PREFIX + "job-name": self.name}
        self.status = copy.deepcopy(manifest.get("status", {})) | {"replicaStatuses": {}}
        self.status.setdefault("conditions", [])

    def reconcile(self):
        pods = self.api.list("pods", self.namespace, selector(self.labels))
        if not self.status["conditions"]:
            self.set("Created", f"PyTorchJob {self.name} is created.")
        if self.holds("Succeeded") or self.holds("Failed"):
            self.clean_up(pods)
            return
        if self.run_policy.get("suspend"):
            for pod in pods:
                self.remove(pod)
            self.set("Suspended", f"PyTorchJob {self.name} is suspended.", clears=["Running"])
        else:
            if self.holds("Suspended"):
                self.set("Suspended", f"PyTorchJob {self.name} is resumed.", status="False")
            self.run(pods)
        if self.status != self.manifest.get("status"):
            self.api.patch("pytorchjobs", self.namespace, f"{self.name}/status", {"status": self.status})

    def run(self, pods):
        by_index = {int(pod["metadata"]["labels"][PREFIX + "replica-index"]): pod for pod in pods}
        counts = {"active": 0, "succeeded": 0, "failed": 0}
        restarts, restarting = 0, False
        for index in sorted({*range(self.replicas), *by_index}):
            pod = by_index.get(index)
            if pod is None:
                self.create(index)
                continue
            if index >= self.replicas:
                self.remove(pod)
            phase = pod["status"]["phase"]
            containers = pod["status"].get("containerStatuses", [])
            if phase == "Failed" and self.may_retry(containers):
                self.report_exit(pod, containers)
                self.api.delete("pods", self.namespace, pod["metadata"]["name"])
                restarting = True
            elif phase == "Running" and "deletionTimestamp" in pod["metadata"] and self.restart_policy == "Never":
                counts["failed"] += 1
            elif phase in ("Running", "Succeeded", "Failed"):
                counts["active" if phase == "Running" else phase.lower()] += 1
            if phase == "Running":
                restarts += sum(container["restartCount"] for container in containers)
        self.status["replicaStatuses"] = {"Worker": counts | {"selector": selector(self.labels)}}

        limit = self.run_policy.get("backoffLimit")
        if limit is not None and restarts >= max(limit, 1):
            self.set("Failed", f"Job {self.name} has failed because it has reached the specified backoff limit")
        elif counts["succeeded"] >= (1 if "elasticPolicy" in self.spec else self.replicas):
            self.set("Succeeded", f"PyTorchJob {self.name} successfully completed.", clears=["Running"])
        elif counts["failed"]:
            message = f"PyTorchJob {self.name} is failed because {counts['failed']} Worker replica(s) failed."
            self.set("Failed", message, clears=["Running"])
        elif restarting:
            self.set("Restarting", f"PyTorchJob {self.name} is restarting.", clears=["Running"])
        elif counts["active"]:
            self.set("Running", f"PyTorchJob {self.name} is running.", clears=["Restarting"])

    def may_retry(self, containers):
        if self.restart_policy != "ExitCode":
            return self.restart_policy != "Never"
        ended = [c["state"]["terminated"] for c in containers if c["name"] == "pytorch" and "terminated" in c["state"]]
        return not ended or ended[0]["exitCode"] >= 128

    def report_exit(self, pod, containers):
        for ended in (container["state"].get("terminated") for container in containers):
            if ended:
                message = f"Pod: {self.namespace}.{pod['metadata']['name']} exited with code {ended['exitCode']}"
                self.report("Normal", "ExitedWithCode", message, pod["metadata"]["uid"])

    def clean_up(self, pods):
        policy = self.run_policy.get("cleanPodPolicy", "None")
        for pod in pods:
            if policy == "All" or (policy == "Running" and pod["status"]["phase"] in ("Running", "Pending")):
                self.remove(pod)

    def remove(self, pod):
        if "deletionTimestamp" not in pod["metadata"]:
            self.api.delete("pods", self.namespace, pod["metadata"]["name"])
        self.api.delete("services", self.namespace, pod["metadata"]["name"])

    def create(self, index):
        template = copy.deepcopy(self.worker["template"])
        labels = self.labels | {PREFIX + "replica-type": "worker", PREFIX + "replica-index": str(index)}
        owner = owner_of(self.manifest)
        metadata = {"name": f"{self.name}-worker-{index}", "ownerReferences": [owner], "labels": labels}

        spec = template["spec"]
        if "restartPolicy" in spec:
            message = "Restart policy in pod template will be overwritten by restart policy in replica spec"
            self.report("Warning", "SettedPodTemplateRestartPolicy", message, f"policy-{index}")
        spec["restartPolicy"] = "Never" if self.restart_policy == "ExitCode" else self.restart_policy
        for container in spec["containers"]:
            container.setdefault("env", []).extend({"name": k, "value": str(v)} for k, v in self.variables().items())
        ports = next(c for c in spec["containers"] if c["name"] == "pytorch").setdefault("ports", [])
        if all(port.get("name") != "pytorchjob" for port in ports):
            ports.append({"name": "pytorchjob", "containerPort": DEFAULT_PORT})

        given = template.get("metadata", {})
        pod_labels = given.get("labels", {}) | labels | ({PREFIX + "job-role": "master"} if index == 0 else {})
        pod = {"metadata": given | metadata | {"labels": pod_labels}, "spec": spec}
        try:
            self.api.create("pods", self.namespace, pod, allow=[409])
        except RefusedError as refusal:
            self.report("Warning", "FailedCreatePod", f"Error creating: {refusal}", owner["uid"])
            return
        ports = [{"name": port.get("name"), "port": port["containerPort"]} for port in ports]
        service = {"metadata": metadata, "spec": {"clusterIP": "None", "selector": labels, "ports": ports}}
        self.api.create("services", self.namespace, service, allow=[409])

    def variables(self):
        variables = {"PYTHONUNBUFFERED": 1, "PET_NPROC_PER_NODE": self.spec.get("nprocPerNode", "auto")}
        elastic = self.spec.get("elasticPolicy")
        if elastic is None:
            return variables | {"PET_NNODES": self.replicas}
        fewest = elastic.get("minReplicas", elastic.get("maxReplicas", self.replicas))
        host = elastic.get("rdzvHost", f"{self.name}-worker-0")
        variables |= {
            "PET_NNODES": f"{fewest}:{elastic.get('maxReplicas', fewest)}",
            "PET_RDZV_BACKEND": elastic.get("rdzvBackend", "c10d"),
            "PET_RDZV_ENDPOINT": f"{host}:{elastic.get('rdzvPort', DEFAULT_PORT)}",
        }
        if "rdzvConf" in elastic:
            variables["PET_RDZV_CONF"] = ",".join(f"{pair['key']}={pair['value']}" for pair in elastic["rdzvConf"])
        optional = {"maxRestarts": "PET_MAX_RESTARTS", "rdzvId": "PET_RDZV_ID"}
        return variables | {name: elastic[field] for field, name in optional.items() if field in elastic}

    def report(self, kind, reason, message, key):
        report(self.api, self.manifest, kind, reason, message, key)

    def holds(self, kind):
        return any(c["type"] == kind and c["status"] == "True" for c in self.status["conditions"])

    def set(self, kind, message, status="True", clears=()):
        conditions = self.status["conditions"]
        if not any(c["type"] == kind and c["status"] == status for c in conditions):
            new = {"type": kind, "status": status, "reason": f"PyTorchJob{kind}", "message": message}
            kept = [c for c in conditions if c["type"] not in (kind, *clears)]
            self.status["conditions"] = [*kept, new | {"lastTransitionTime": now()}]


def report(api, manifest, kind, reason, message, key):
    owner, namespace = owner_of(manifest), manifest["metadata"]["namespace"]
    about = {field: owner[field] for field in ("apiVersion", "kind", "name", "uid")} | {"namespace": namespace}
    event = {"metadata": {"name": f"{owner['name']}.{key}"}, "involvedObject": about, "type": kind}
    event |= {"reason": reason, "message": message, "lastTimestamp": now()}
    api.create("events", namespace, event, allow=[403, 409])


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
