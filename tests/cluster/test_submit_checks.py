"""`submit` and `doctor` against a real API server. No test here starts a pod of a job."""

import itertools
import json

import pytest
import yaml

from genk8s.cluster.client import WORKLOADS, Cluster, RefusedError, Resource
from genk8s.submission import creation, helm
from genk8s.submission.component import train
from genk8s.submission.scheduler import Genk8sScheduler
from genk8s_trainers.errors import UserError
from tests.support.programs import ROOT, assert_refused, wait_for

pytestmark = pytest.mark.cluster

NOWHERE = ["--node-selector", "no-such=node", "--skip-checks"]


def submit(researcher, *arguments, name="job1", **variables):
    return researcher.genk8s(
        "submit", "randar", "--name", name, "--preset", "tiny", *arguments, check=False, **variables
    )


def test_the_bare_command_creates_a_pytorchjob_that_owns_its_parts(bare_researcher, needs_kind):
    needs_kind("pytorchjob")
    researcher, command = bare_researcher, ["submit", "randar", "--nodes", "4", "--gpus", "8"]
    assert_refused(researcher.genk8s(*command, check=False), "There is nothing at", "data.path")
    key = "data/imagenet-llamagen-adm-256_codes/index.json"
    researcher.store.client().put_object(Bucket=researcher.bucket.removeprefix("s3://"), Key=key, Body=b"{}")
    result = researcher.genk8s(*command)
    [job] = researcher.api.list("pytorchjobs", researcher.namespace)
    name = job["metadata"]["name"]
    assert job["metadata"]["annotations"]["genk8s.io/run"] == f"{researcher.bucket}/runs/{name}"
    assert f"genk8s status {name}" in result.stdout
    assert len(researcher.leftovers(name)) >= 5
    researcher.api.delete("pytorchjobs", researcher.namespace, name)
    wait_for(lambda: not researcher.leftovers(name), "the garbage collector", pause=0.5)


def test_the_real_crds_accept_every_kind_strictly(bare_researcher, needs_kind):
    needs_kind("pytorchjob", "trainjob")
    cluster = Cluster()
    everything = {"spot": True, "queue": "q", "priority": "p", "resources": ["rdma/ib=1"], "tolerations": ["a=b"]}
    for kind, nodes, options in itertools.product(
        ("pytorchjob", "job", "trainjob"), ("1", "4", "2:4"), ({}, everything)
    ):
        app = train(family="randar", nodes=nodes, gpus=8, volumes=["data:/data"], memory="1Gi")
        for manifest in Genk8sScheduler("test").submit_dryrun(app, options | {"kind": kind}).request.objects:
            assert cluster.try_out(manifest) == []
    for example in (ROOT / "k8s/examples").glob("*.yaml"):
        for manifest in yaml.safe_load_all(example.read_text()):
            assert cluster.try_out(manifest) == []
    with pytest.raises(RefusedError, match="unknown field"):
        cluster.try_out(manifest | {"spec": manifest["spec"] | {"typo": 1}})


def test_mistakes_are_refused_and_nothing_is_created(bare_researcher):
    researcher = bare_researcher
    (researcher.folder / "typo.yaml").write_text("spec: {containers: [{name: worker, imagePullPolcy: Always}]}")
    for flags, words in [
        (["--ipc-lock"], ["restricted", "IPC_LOCK", "kubectl label"]),
        (["--pod-patch", "typo.yaml"], ["imagePullPolcy"]),
        (["--volume", "data:/data"], ["no PersistentVolumeClaim data"]),
        (["--service-account", "nobody"], ["no ServiceAccount nobody"]),
        (["--queue", "research"], ["research"]),
        (["--out", "s3://missing/a"], ["no bucket 'missing'"]),
        (["--namespace", "default", "--image", "a", "--out", "s3://b/a"], ["may not", "genk8s-researcher"]),
    ]:
        assert_refused(submit(researcher, "--kind", "job", *flags), *words)
    admin = {"KUBECONFIG": str(researcher.api.kubeconfig)}
    for flags, words in [
        (["--memory", "900Ti"], ["Lower --memory"]),
        (["--secret", "absent"], ["no Secret absent"]),
        (["--priority", "absent"], ["no PriorityClass absent"]),
    ]:
        assert_refused(submit(researcher, "--kind", "job", "-n", researcher.namespace, *flags, **admin), *words)
    assert_refused(submit(researcher, "--kind", "job", AWS_SECRET_ACCESS_KEY="wrong"), "refused the credentials")
    researcher.api.delete("secrets", researcher.namespace, "s3")
    assert_refused(submit(researcher, "--kind", "job"), "no Secret s3")
    assert researcher.leftovers("job1") == []


def test_a_missing_crd_is_named_with_the_way_round_it(bare_researcher, monkeypatch):
    # The real CRD is installed, so this test asks for a version that no cluster has.
    monkeypatch.setitem(WORKLOADS, "pytorchjob", Resource("kubeflow.org/v0", "PyTorchJob", "pytorchjobs"))
    with pytest.raises(UserError, match=r"no PyTorchJob CRD\. Use --kind job"):
        Genk8sScheduler("test").submit(train(family="randar", preset="tiny", name="job1", nodes="2"), {})
    assert bare_researcher.leftovers("job1") == []


def test_a_taken_name_and_a_live_run_are_refused(bare_researcher):
    assert submit(bare_researcher, "--kind", "job", *NOWHERE).returncode == 0
    assert_refused(submit(bare_researcher, "--kind", "job", "--via", "helm", *NOWHERE), "already a job job1")
    again = submit(bare_researcher, "--kind", "job", "--out", f"{bare_researcher.bucket}/runs//job1/", name="job2")
    assert_refused(again, "The job job1 is training")
    assert "jobs/job1" in bare_researcher.leftovers("job1")


@pytest.mark.parametrize("via", ["torchx", "helm"])
def test_a_refusal_halfway_removes_what_was_made_and_nothing_else(bare_researcher, via):
    researcher = bare_researcher
    researcher.create("resourcequotas", "few", spec={"hard": {"count/jobs.batch": "1"}})
    wait_for(lambda: researcher.api.get("resourcequotas", researcher.namespace, "few")["status"], "the quota")
    assert_refused(submit(researcher, "--kind", "job", "--nodes", "2", "--via", via, *NOWHERE), "quota", "few")
    wait_for(lambda: not researcher.leftovers("job1"), "its removal", pause=0.5)

    researcher.api.delete("resourcequotas", researcher.namespace, "few")
    researcher.create("services", "job1-rdzv", spec={"clusterIP": "None"})
    assert_refused(submit(researcher, "--kind", "job", "--nodes", "2", "--via", via, *NOWHERE), "job1-rdzv", "exists")
    wait_for(lambda: researcher.leftovers("job1") == ["services/job1-rdzv"], "its removal", pause=0.5)


def test_an_interrupt_halfway_removes_what_was_made(bare_researcher, monkeypatch):
    app = train(family="randar", name="job1", nodes="2")
    submission = Genk8sScheduler("test").submit_dryrun(app, {"kind": "job"}).request
    cluster = Cluster()
    create = cluster.create

    def lose_the_answer(manifest):
        create(manifest)
        if manifest["kind"] == "Service":
            raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "create", lose_the_answer)
    with pytest.raises(KeyboardInterrupt):
        creation.create(cluster, submission.objects)
    wait_for(lambda: not bare_researcher.leftovers("job1"), "its removal", pause=0.5)


def test_helm_makes_the_runtime_before_the_trainjob(bare_researcher, needs_kind):
    needs_kind("trainjob")
    assert submit(bare_researcher, "--kind", "trainjob", "--via", "helm").returncode == 0
    runtime, job = (
        bare_researcher.api.get(plural, bare_researcher.namespace, "job1")
        for plural in ("trainingruntimes", "trainjobs")
    )
    assert int(runtime["metadata"]["resourceVersion"]) < int(job["metadata"]["resourceVersion"])
    bare_researcher.genk8s("cancel", "job1")
    assert bare_researcher.leftovers("job1") == []


def test_the_job_chart_finds_the_platforms_defaults_and_keeps_its_id(bare_researcher, needs_kind):
    needs_kind("pytorchjob")
    researcher, chart = bare_researcher, helm.chart_folder("genk8s-job")
    for action in ("install", "upgrade"):
        researcher.helm(action, "job1", chart, "--set", "family=randar,nodes=4,gpus=8")
        stored = researcher.api.get("pytorchjobs", researcher.namespace, "job1")
        assert stored["metadata"]["generation"] == 1
    shown = researcher.genk8s("submit", "randar", "--nodes", "4", "--gpus", "8", "--name", "job1", "--dry-run").stdout
    expected = next(yaml.safe_load_all(shown))
    ids = [manifest["metadata"]["annotations"]["genk8s.io/job-id"] for manifest in (expected, stored)]
    [wanted, made] = [manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"] for manifest in (expected, stored)]
    for container in made["spec"]["containers"]:
        del container["ports"][0]["protocol"]
    assert json.dumps(made, sort_keys=True) == json.dumps(wanted, sort_keys=True).replace(*ids)


def test_doctor_reports_each_failure_with_its_fix(bare_researcher):
    researcher = bare_researcher

    def doctor(*flags):
        result = researcher.genk8s("doctor", "--json", "--kind", "job", *flags, check=False)
        findings = json.loads(result.stdout)
        failed = {finding["check"]: finding["message"] for finding in findings if finding["level"] == "failed"}
        assert result.returncode == (2 if failed else 0)
        return failed, {finding["check"] for finding in findings if finding["level"] == "ok"}

    failed, passed = doctor()
    assert not failed
    assert passed >= {"cluster", "platform", "kind", "permissions", "pod", "secret", "service account", "bucket"}
    assert set(doctor("--namespace", "default")[0]) == {"platform", "permissions"}
    researcher.api.patch("secrets", researcher.namespace, "s3", {"data": {"AWS_SECRET_ACCESS_KEY": None}})
    researcher.store.client().delete_bucket(Bucket=researcher.bucket.removeprefix("s3://"))
    failed, _ = doctor()
    assert set(failed) == {"secret", "bucket"}
    assert "Add AWS_SECRET_ACCESS_KEY" in failed["secret"]
    assert "Create it" in failed["bucket"]
