"""Jobs and pods as the API server returns them, for states that the local cluster cannot be brought into."""

import time

from genk8s.operate.job import Job, Pod


def ago(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))


def metadata(name, role="worker", **fields):
    labels = {"genk8s.io/job": "a", "genk8s.io/role": role}
    return {"name": name, "namespace": "lab", "uid": name, "creationTimestamp": ago(7200), "labels": labels} | fields


def job(size=2, nodes="2:4", conditions=(), run="s3://bucket/runs/a", suspend=False):
    annotations = {"genk8s.io/nodes": nodes, "genk8s.io/task": "train" if run else "sample"} | (
        {"genk8s.io/run": run} if run else {}
    )
    status = {"startTime": ago(7200), "conditions": [{"type": kind, "status": "True"} for kind in conditions]}
    spec = {"parallelism": size, "suspend": suspend}
    return Job({"kind": "Job", "metadata": metadata("a", annotations=annotations), "spec": spec, "status": status})


def pod(index=0, phase="Running", state=None, role="worker", changed=5, deleted=None, **status):
    own = metadata(f"a-{index}", role, **({} if deleted is None else {"deletionTimestamp": ago(deleted)}))
    own["labels"]["batch.kubernetes.io/job-completion-index"] = str(index)
    container = {"name": "pytorch", "resources": {"limits": {"memory": "64Gi", "nvidia.com/gpu": "8"}}}
    status |= {"phase": phase, "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": ago(changed)}]}
    status["containerStatuses"] = [{"name": "pytorch", "image": "image", "state": state or {"running": {}}}]
    spec = {"nodeName": f"gpu-{index}", "containers": [{"name": "mesh-proxy"}, container]}
    return Pod({"metadata": own, "spec": spec, "status": status})


def silent(index=1):
    """A pod that was running when its node stopped answering."""
    found = pod(index)
    found.status["conditions"] = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]
    return found


def exited(code, index=1, changed=5, **fields):
    state = {"terminated": {"exitCode": code} | fields}
    return pod(index, "Failed" if code else "Succeeded", state, changed=changed)
