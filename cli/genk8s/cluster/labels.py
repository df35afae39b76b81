"""The names, labels and annotations by which a job's objects are found. The job chart uses the same ones."""

import re
import reprlib

from genk8s_trainers.errors import UserError

# These labels are on every object and pod of a job.
JOB = "genk8s.io/job"
ROLE = "genk8s.io/role"
WORKER, RENDEZVOUS, SUPERVISOR = "worker", "rendezvous", "supervisor"

# These annotations are on the workload: the PyTorchJob, Job or TrainJob that has the job's name.
TASK = "genk8s.io/task"
"""`train`, `prepare`, `sample` or `eval`; missing on a TorchX app that is not ours."""
FAMILY = "genk8s.io/family"
RUN = "genk8s.io/run"
"""The run's location. Only a training job has it."""
NODES = "genk8s.io/nodes"
"""The allowed number of nodes, written as MIN:MAX even for a job of fixed size."""
JOB_ID = "genk8s.io/job-id"
OUT = "genk8s.io/out"
"""Where a job that does not train writes its results."""

# These annotations hold the state of a workload that is suspended until its supervisor starts it.
AFTER = "genk8s.io/after"
"""The jobs that have yet to finish, each as NAME or NAME/JOB_ID, with commas. The supervisor removes it last."""
LATER_QUEUE = "genk8s.io/queue"
"""The queue that it joins then."""
HELD = "genk8s.io/held"
"""The user has suspended it meanwhile."""
FAILURE = "genk8s.io/failure"
"""Why it will never start."""
RETRY_AT = "genk8s.io/retry-at"
"""When a job that has given its nodes back asks for them again, in seconds since the epoch."""

QUEUE = "kueue.x-k8s.io/queue-name"
NO_QUEUE = "genk8s-waiting"
"""A queue that does not exist. In it a job takes no quota, and Kueue does not put it into a default queue."""
QUEUE_LEAST = "kueue.x-k8s.io/job-min-parallelism"
QUEUE_RESIZES = "kueue.x-k8s.io/job-completions-equal-parallelism"
QUEUE_PRIORITY = "kueue.x-k8s.io/priority-class"
GPU = "nvidia.com/gpu"
POD_SECURITY = "pod-security.kubernetes.io/enforce"

DEFAULTS_CONFIG_MAP = "genk8s-defaults"
METRICS_PORT_NAME = "metrics"
RENDEZVOUS_PORT = 29400

# The name that each kind of job gives the training container, which is the first in its pod template.
WORKER_CONTAINER = {"pytorchjob": "pytorch", "job": "pytorch", "trainjob": "node"}
INDEX_LABEL = {
    "pytorchjob": "training.kubeflow.org/replica-index",
    "job": "batch.kubernetes.io/job-completion-index",
    "trainjob": "batch.kubernetes.io/job-completion-index",
}
# A pod's host name may have 63 characters, including a suffix such as `-worker-999` or `-node-0-999-abcde`.
LONGEST_NAME = {"pytorchjob": 52, "job": 52, "trainjob": 46}
MOST_NODES = 1000

_NAME = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
_RENDEZVOUS_SUFFIX = "-rdzv"


def rendezvous_name(job: str) -> str:
    """The name of the rendezvous's Job and Service. A job of one fixed node has neither."""
    return job + _RENDEZVOUS_SUFFIX


def supervisor_name(job: str) -> str:
    return f"{job}-{SUPERVISOR}"


def selector(job: str | None = None, role: str | None = None) -> str:
    """Selects the objects of one job or of all jobs, and perhaps only those of one role."""
    return (f"{JOB}={job}" if job else JOB) + (f",{ROLE}={role}" if role else "")


def is_job_name(text: str) -> bool:
    return len(text) <= max(LONGEST_NAME.values()) and _NAME.fullmatch(text) is not None


def check_job_name(name: str, kind: str) -> None:
    """Refuse a name that Kubernetes would refuse only later, when it derives the names of pods and Services."""
    if not _NAME.fullmatch(name):
        raise UserError(
            f"{reprlib.repr(name)} cannot name a job. Use lower-case letters, digits and '-', starting with a letter "
            "and not ending with '-'."
        )
    if len(name) > LONGEST_NAME[kind]:
        raise UserError(
            f"The job's name has {len(name)} characters, which makes its pods' names too long. "
            f"Use at most {LONGEST_NAME[kind]}."
        )
    if name.endswith(_RENDEZVOUS_SUFFIX):
        raise UserError(f"Names that end in {_RENDEZVOUS_SUFFIX} are kept for rendezvous servers. Choose another.")
