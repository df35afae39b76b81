"""Chains, queues and dead nodes, for each kind of job.

What the workers compute does not matter here, so they run a shell. The supervisors run in this process, under their own
account and by the test's clock; `test_batch.py` has them in pods.
"""

import json
import threading
import time

import pytest
import yaml

from genk8s.cluster.client import Cluster
from genk8s.operate.follow import follow_job
from genk8s.operate.job import find_job
from genk8s.operate.status import status_of
from genk8s.operate.supervisor import Supervisor
from genk8s_trainers.errors import Genk8sError, UserError
from tests.charts.rendering import render
from tests.cluster.api import Api, RefusedError
from tests.cluster.kueue import FLAVOR_TOLERATION, Kueue
from tests.cluster.pytorch_operator import now
from tests.cluster.researcher import SECONDS, SMALL
from tests.cluster.webhooks import webhooks
from tests.support.programs import invoke, wait_for

pytestmark = pytest.mark.cluster

KINDS = ("pytorchjob", "job", "trainjob")
SLEEP = "trap 'exit 143' TERM; sleep 900 & wait"


class Lab:
    """A namespace with the stand-ins' webhooks, in which no rendezvous or supervisor finds a node."""

    def __init__(self, researcher, monkeypatch):
        self.researcher, self.api, self.namespace = researcher, researcher.api, researcher.namespace
        self.set_default(rendezvousNodeSelector='{"no-such": "node"}')
        (file := researcher.folder / "supervisor").write_text(researcher.kubeconfig_of("genk8s-supervisor"))
        with monkeypatch.context() as patch:
            patch.setenv("KUBECONFIG", str(file))
            self._as_supervisor = Cluster()
        self.cluster = Cluster()

    def set_default(self, **values):
        self.api.patch("configmaps", self.namespace, "genk8s-defaults", {"data": values})

    def submit(self, name, *flags, script=SLEEP, is_alone=False, **spec):
        """With `is_alone`, only one of its pods fits the cluster's node."""
        if is_alone:
            own = {"matchLabels": {"genk8s.io/job": name}}
            apart = [{"topologyKey": "kubernetes.io/hostname", "labelSelector": own}]
            spec["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
        worker = {"name": "worker", "command": ["sh", "-c", script]}
        (file := self.researcher.folder / "patch.json").write_text(
            json.dumps({"spec": spec | {"containers": [worker]}})
        )
        small = [*SMALL, "--memory", "64Mi", "--pod-patch", file]
        return invoke("submit", "randar", "--preset", "tiny", "--name", name, *small, *flags)

    def supervisor(self, name, refused=()):
        args = self.api.get("jobs", self.namespace, f"{name}-supervisor")["spec"]["template"]["spec"]["containers"][0][
            "args"
        ]
        return Supervisor(self._as_supervisor, name, args[-3], int(args[-1]), lambda: refused)

    def tend(self, supervisor, at=0):
        """One look. As in its pod, it looks again if a controller has changed the job meanwhile."""
        supervisor = self.supervisor(supervisor) if isinstance(supervisor, str) else supervisor
        while True:
            try:
                return supervisor.tend(at)
            except UserError as error:
                if "meanwhile" not in str(error):
                    raise

    def status(self, name):
        return status_of(self.cluster, find_job(self.cluster, name))

    def wait_for_pods(self, name, count):
        def has_them():
            pods = [pod for pod in self.researcher.pods(name) if pod["spec"].get("nodeName")]
            return [pod["status"]["phase"] for pod in pods if pod["status"]["phase"] != "Failed"] == ["Running"] * count

        wait_for(has_them, f"{count} pods of {name}", SECONDS, pause=0.5)

    def warnings(self):
        events = self.api.list("events", self.namespace)
        return {event["reason"] for event in events if event["type"] == "Warning"} - {"FailedScheduling"}


@pytest.fixture
def lab(researcher, needs_kind, monkeypatch):
    needs_kind(*KINDS)
    with webhooks(researcher.api, researcher.namespace, researcher.folder):
        yield Lab(researcher, monkeypatch)


def test_a_job_waits_without_pods_and_starts_once_all_before_it_have_finished(lab):
    with pytest.raises(UserError, match="Unknown job 'first'"):
        lab.submit("early", "--after", "first")
    assert lab.researcher.leftovers("early") == []
    for name in ("first", "second"):
        lab.submit(name, "--kind", "job", script="exit 0", schedulingGates=[{"name": "example.com/test"}])

    def finish(name):
        (pod,) = wait_for(lambda: lab.researcher.pods(name), name, pause=0.5)
        lab.api.patch("pods", lab.namespace, pod["metadata"]["name"], {"spec": {"schedulingGates": []}})
        lab.researcher.wait(name, lambda status: status.state == "finished")

    for kind, via in zip(KINDS, ("helm", "torchx", "helm"), strict=True):
        lab.submit(kind, "--kind", kind, "--via", via, "--nodes", "1:2", "--after", "first", "--after", "second")
    assert "first,second" in invoke("list").stdout
    finish("first")
    # No supervisor has seen the first job finish before it is removed.
    invoke("cancel", "first")
    invoke("suspend", "job")
    for kind in KINDS:
        assert lab.tend(kind)
        assert (lab.status(kind).after, lab.status(kind).state) == (
            ["second"],
            "suspended" if kind == "job" else "waiting",
        )
        assert lab.researcher.pods(kind) == lab.researcher.pods(kind, "rendezvous") == []
    assert "Waiting for second to finish. Its supervisor" in lab.status("trainjob").reason

    finish("second")
    assert [lab.tend(kind) for kind in KINDS] == [False, True, False]
    assert (lab.status("job").state, find_job(lab.cluster, "job").is_suspended) == ("suspended", True)
    invoke("resume", "job")
    assert not lab.tend("job")
    for kind in KINDS:
        lab.wait_for_pods(kind, 2)
        assert len(lab.researcher.pods(kind, "rendezvous")) == 1
    assert lab.warnings() == set()


def test_a_failure_or_a_cancel_goes_down_the_whole_chain(lab):
    lab.submit("first", "--kind", "job", script="echo No faces here. >&2; exit 2", schedulingGates=[{"name": "a.b/c"}])
    lab.submit("second", "--kind", "pytorchjob", "--after", "first")
    lab.submit("third", "--kind", "trainjob", "--after", "second")
    (pod,) = wait_for(lambda: lab.researcher.pods("first"), "its pod", pause=0.5)
    lab.api.patch("pods", lab.namespace, pod["metadata"]["name"], {"spec": {"schedulingGates": []}})
    lab.researcher.wait("first", lambda status: status.has_ended)
    assert not (lab.tend("second") or lab.tend("third"))
    with pytest.raises(Genk8sError, match=r"third failed\. It never started, because the job first failed.*No faces"):
        follow_job(lab.cluster, "third")
    with pytest.raises(UserError, match="third has failed"):
        lab.submit("fourth", "--after", "third")
    with pytest.raises(UserError, match="third has failed"):
        invoke("resume", "third")

    def submit_a():
        lab.submit("a", "--kind", "job", "--node-selector", "no-such=node", "--skip-checks")

    submit_a()
    lab.submit("b", "--after", "a")
    lab.submit("c", "--after", "b")
    invoke("cancel", "a")
    # Another job of that name is not the one that they waited for.
    submit_a()
    assert not (lab.tend("b") or lab.tend("c"))
    assert (lab.status("c").state, lab.status("c").reason) == (
        "failed",
        "It never started, because the job a was cancelled.",
    )
    invoke("cancel", "third")
    assert lab.researcher.leftovers("third") == []


def test_a_job_below_its_least_size_gives_its_nodes_back_and_asks_again(lab):
    for kind in KINDS:
        lab.submit(kind, "--kind", kind, "--nodes", "2", "--patience", "600", is_alone=True)
    for kind in KINDS:
        lab.wait_for_pods(kind, 1)
        supervisor, begun = lab.supervisor(kind), time.time()
        assert lab.tend(supervisor, begun) and lab.tend(supervisor, begun + 599)
        assert not find_job(lab.cluster, kind).is_suspended
        lab.tend(supervisor, begun + 600)
    for kind in KINDS:
        lab.wait_for_pods(kind, 0)
        assert "has given its nodes back. It asks again at" in lab.status(kind).reason
    invoke("suspend", "trainjob")
    for kind in KINDS:
        lab.tend(kind, begun + 900)
        assert find_job(lab.cluster, kind).is_suspended
        lab.tend(kind, begun + 1200)
    assert lab.status("trainjob").state == "suspended"
    lab.wait_for_pods("job", 1), lab.wait_for_pods("pytorchjob", 1)

    lab.submit("whole", "--kind", "job", "--nodes", "2", "--patience", "600")
    lab.wait_for_pods("whole", 2)
    for refused in ((), ("node",)):
        supervisor = lab.supervisor("whole", refused)
        lab.tend(supervisor, begun), lab.tend(supervisor, begun + 600)
        assert find_job(lab.cluster, "whole").is_suspended == bool(refused)


def test_a_queue_admits_a_job_with_what_it_has_and_leaves_it_there(lab):
    kueue = Kueue(lab.api, lab.namespace, pods=0)
    with pytest.raises(UserError, match=r"Kueue ignores a PyTorchJob.*kubeflow\.org/pytorchjob"):
        lab.submit("ignored", "--queue", "shared", "--kind", "pytorchjob")
    lab.submit("ignored", "--queue", "shared", "--kind", "pytorchjob", "--skip-checks")
    lab.submit("patient", "--queue", "shared", "--nodes", "1:3", "--via", "helm", is_alone=True)
    lab.submit("later", "--queue", "shared", "--after", "patient")
    kueue.reconcile()
    assert (lab.status("patient").state, lab.status("patient").reason) == (
        "queued",
        "Waiting in queue shared: 1 more needed.",
    )

    kueue.pods = 2
    kueue.reconcile()
    assert (lab.status("patient").nodes, kueue.used) == (2, 2)
    with pytest.raises(UserError, match="Queue shared holds quota"):
        invoke("scale", "patient", "1")
    # The quota is for two pods and the nodes are for one, as after the loss of a spot node.
    lab.wait_for_pods("patient", 1)
    lab.tend(supervisor := lab.supervisor("patient"))
    kueue.reconcile(is_late=True)
    assert "not all of its pods ran in time" in lab.status("patient").reason
    lab.tend(supervisor)
    lab.wait_for_pods("patient", 0)
    kueue.reconcile()
    lab.wait_for_pods("patient", 1)
    kueue.reconcile(is_late=True)
    assert (lab.status("patient").running_nodes, kueue.used, lab.status("later").state) == (1, 1, "waiting")

    with lab.researcher.start("suspend", "patient") as suspending:
        wait_for(lambda: kueue.reconcile() or suspending.poll() is not None, "the suspension", SECONDS, pause=1)
    assert (suspending.returncode, lab.status("patient").state, kueue.used) == (0, "suspended", 0)
    invoke("scale", "patient", "3")
    invoke("resume", "patient")
    kueue.reconcile()
    assert kueue.used == 2

    lab.researcher.wait("ignored", lambda status: "kubectl edit configmap kueue-manager-config" in status.reason)
    lab.set_default(queue="shared")
    assert invoke("doctor", "--gpus", "0").exit_code == 0
    assert "Kueue ignores a PyTorchJob" in invoke("doctor", "--kind", "pytorchjob").stdout
    lab.set_default(queue="")
    kueue.create("LocalQueue", {"name": "default"}, {"clusterQueue": lab.namespace})
    with pytest.raises(UserError, match="Add --queue default"):
        lab.submit("hasty", "--kind", "job", "--after", "patient")


def test_a_trainjob_keeps_its_tolerations_passes_its_webhook_and_can_be_deleted(lab):
    kueue = Kueue(lab.api, lab.namespace, pods=1)
    # The platform lets the supervisor read flavors only where it lets researchers do so.
    for item in render("genk8s", "--namespace", lab.namespace, "--set", "researchers.users={someone}").values():
        if item["metadata"]["name"] == f"genk8s-queues-{lab.namespace}":
            lab.api.create(f"{item['kind'].lower()}s", None, item)
    lab.submit("modern", "--kind", "trainjob", "--queue", "shared", "--toleration", "mine")
    kueue.reconcile()
    assert (kueue.used, lab.tend("modern")) == (0, False)
    kueue.reconcile()
    lab.wait_for_pods("modern", 1)
    tolerations = lab.researcher.pods("modern")[0]["spec"]["tolerations"]
    assert FLAVOR_TOLERATION in tolerations and "mine" in [toleration["key"] for toleration in tolerations]
    assert {toleration.get("tolerationSeconds") for toleration in tolerations} == {None, 30}
    lab.api.delete("trainjobs", lab.namespace, "modern", propagationPolicy="Foreground")
    wait_for(lambda: not lab.api.get("trainjobs", lab.namespace, "modern"), "its deletion", SECONDS, pause=0.5)
    invoke("cancel", "modern")
    assert lab.researcher.leftovers("modern") == []

    lab.researcher.create("resourcequotas", "none", spec={"hard": {"count/jobs.batch": "0"}})
    wait_for(lambda: lab.api.get("resourcequotas", lab.namespace, "none")["status"], "the quota", pause=0.5)
    printed = list(yaml.safe_load_all(lab.submit("plain", "--kind", "trainjob", "--dry-run").stdout))
    with pytest.raises(RefusedError, match="must be created before"):
        lab.api.create("trainjobs", lab.namespace, next(item for item in printed if item["kind"] == "TrainJob"))
    for manifest in printed:
        lab.cluster.create(manifest)
    status = lab.researcher.wait("plain", lambda status: "refuses this TrainJob's JobSet" in status.reason)
    assert "exceeded quota: none" in status.reason


@pytest.fixture
def power_cut(lab):
    """A node without a kubelet, named as the namespace. Kubernetes finds it dead 50 s after this event is set."""
    is_cut, api = threading.Event(), Api(lab.api.kubeconfig)

    def status():
        return {"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now()}]}}

    def beat():
        while not is_cut.wait(10):
            api.patch("nodes", None, f"{lab.namespace}/status", status())

    api.create("nodes", None, {"metadata": {"name": lab.namespace}} | status())
    (beating := threading.Thread(target=beat)).start()
    yield is_cut
    is_cut.set()
    beating.join()
    api.delete("nodes", None, lab.namespace)


def speak_for(lab, pod, code=None):
    """Report a pod as running, or as having exited with this code."""
    state = {"running": {}} if code is None else {"terminated": {"exitCode": code, "finishedAt": now()}}
    container = {"name": pod["spec"]["containers"][0]["name"], "image": "", "imageID": "", "restartCount": 0}
    status = {
        "phase": "Running" if code is None else "Failed" if code else "Succeeded",
        "conditions": [{"type": kind, "status": str(code is None)} for kind in ("Ready", "ContainersReady")],
        "containerStatuses": [container | {"state": state, "ready": code is None}],
    }
    lab.api.patch("pods", lab.namespace, f"{pod['metadata']['name']}/status", {"status": status})


def test_a_dead_node_blocks_nothing_and_preemptions_do_not_add_up(lab, power_cut):
    ghost = lab.namespace

    def pods_of(name, count):
        def found():
            pods = [pod for pod in lab.researcher.pods(name) if pod["status"]["phase"] == "Pending"]
            return len(pods) == count and pods

        return wait_for(found, f"{count} new pods of {name}", SECONDS, pause=1)

    names = {**dict(zip(KINDS, KINDS, strict=True)), "mended": "job"}
    for name, kind in names.items():
        lab.submit(name, "--kind", kind, "--nodes", "2", "--skip-checks", nodeName=ghost)
    for name in names:
        for pod in pods_of(name, 2):
            speak_for(lab, pod)
    power_cut.set()
    lab.submit("next", "--after", "job")

    # Seven losses would make a Job that counts them together wait for 10 minutes.
    for kind in ("job", "trainjob"):
        lab.submit(f"spot-{kind}", "--kind", kind, "--nodes", "7", "--skip-checks", nodeName=ghost)
        for pod in pods_of(f"spot-{kind}", 7):
            speak_for(lab, pod, 143)
    pods_of("spot-job", 7), pods_of("spot-trainjob", 7)

    for kind in KINDS:
        wait_for(lambda kind=kind: lab.status(kind).running_nodes == 0, "the node to be missed", SECONDS, pause=3)
        assert f"kubectl taint node {ghost} node.kubernetes.io/out-of-service" in lab.status(kind).reason
        speak_for(lab, lab.researcher.pods(kind)[0], 0)
        follow_job(lab.cluster, kind)
        assert lab.status(kind).state == "finished"
    assert not lab.tend("next")
    assert not find_job(lab.cluster, "next").is_suspended
    for kind in KINDS:
        assert "does not answer" in invoke("cancel", kind).stderr
        wait_for(lambda kind=kind: not lab.researcher.pods(kind), "its pods to go", pause=0.5)
        assert not lab.api.get(f"{kind}s", lab.namespace, kind)

    taints = lab.api.get("nodes", None, ghost)["spec"]["taints"]
    remedy = {"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"}
    stuck = {pod["metadata"]["uid"] for pod in lab.researcher.pods("mended")}
    lab.api.patch("nodes", None, ghost, {"spec": {"taints": [*taints, remedy]}})
    wait_for(
        lambda: {pod["metadata"]["uid"] for pod in lab.researcher.pods("mended")} - stuck, "a replacement", SECONDS, 2
    )
