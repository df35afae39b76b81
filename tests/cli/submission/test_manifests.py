import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.components import dist, utils

from genk8s.submission.defaults import Defaults
from genk8s.submission.patch import read_patch
from genk8s_trainers.errors import UserError
from genk8s_trainers.launcher.__main__ import _options, _parser
from tests.cli.submission.plans import as_the_kubelet_passes, container_of, plan, plan_app, pod_of

KINDS = ("pytorchjob", "job", "trainjob")


def launcher_options(submission):
    arguments = [as_the_kubelet_passes(argument) for argument in container_of(submission)["args"]]
    assert arguments[:2] == ["-m", "genk8s_trainers.launcher"]
    return _parser().parse_intermixed_args(arguments[2:])


@pytest.mark.parametrize("nodes", ["1", "4", "2:1000"])
def test_a_pytorchjob_meets_the_rules_of_the_webhook_and_the_controller(nodes):
    job = plan(nodes=nodes, gpus=1, name="a" * 52).objects[0]
    spec, name = job["spec"], job["metadata"]["name"]
    assert re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name)
    assert list(spec["pytorchReplicaSpecs"]) == ["Worker"]
    workers = spec["pytorchReplicaSpecs"]["Worker"]
    assert len(f"{name}-worker-{workers['replicas'] - 1}") <= 63
    assert [(one["name"], bool(one["image"])) for one in workers["template"]["spec"]["containers"]] == [
        ("pytorch", True)
    ]
    assert spec["nprocPerNode"] == "1"
    assert not {"nProcPerNode", "rdzvConf", "standalone"} & set(spec.get("elasticPolicy", {}))
    assert workers["restartPolicy"] == "ExitCode"


def test_a_trainjob_meets_the_rules_of_its_webhook():
    job, runtime, *_ = plan(kind="trainjob", nodes="4", gpus=8).objects
    assert job["spec"]["runtimeRef"] == {"name": runtime["metadata"]["name"], "kind": "TrainingRuntime"}
    assert job["spec"]["trainer"] == {"numNodes": 4, "numProcPerNode": 8}
    [nodes] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    assert (nodes["name"], nodes["replicas"]) == ("node", 1)
    assert nodes["template"]["metadata"]["labels"] == {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    assert nodes["template"]["spec"]["template"]["spec"]["containers"][0]["name"] == "node"


@pytest.mark.parametrize("kind", KINDS)
def test_the_bare_command_takes_the_rest_from_the_platform(kind):
    submission = plan(nodes="4", gpus=8, kind=kind)
    container, options = container_of(submission), launcher_options(submission)
    assert container["image"] == "registry.example.com/team/genk8s-randar:20260101"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert container["envFrom"] == [
        {"secretRef": {"name": "s3"}},
        {"secretRef": {"name": "s3"}, "prefix": "GENK8S_SECRET_"},
    ]
    assert {"name": "GENK8S_BUCKET", "value": "s3://team/ml"} in container["env"]
    assert {"name": "shared-memory", "emptyDir": {"medium": "Memory"}} in pod_of(submission)["volumes"]
    assert (options.out, options.preset, options.default_preset) == ("s3://team/ml/runs/r", None, "main")
    placement = _options(options)
    assert (placement.min_nodes, placement.max_nodes, placement.procs) == (4, 4, 8)
    assert placement.rendezvous == ("r-rdzv", 29400)
    assert placement.grace_seconds < pod_of(submission)["terminationGracePeriodSeconds"]


def test_one_fixed_node_needs_no_rendezvous():
    assert [manifest["kind"] for manifest in plan().objects] == ["PyTorchJob", "NetworkPolicy"]


def test_each_submission_has_a_new_id():
    assert launcher_options(plan()).job_id != launcher_options(plan()).job_id


def test_the_gang_is_the_least_size():
    spec = plan(nodes="2:5").objects[0]["spec"]
    assert spec["runPolicy"]["schedulingPolicy"]["minAvailable"] == spec["elasticPolicy"]["minReplicas"] == 2
    assert spec["pytorchReplicaSpecs"]["Worker"]["replicas"] == 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_queued_job_starts_suspended_and_has_the_queues_priority(kind):
    submission = plan(kind=kind, nodes="2", queue="research", priority="high")
    workload, *parts = submission.objects
    assert workload["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert workload["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "high"
    assert workload["spec"].get("runPolicy", workload["spec"])["suspend"] is True
    assert "priorityClassName" not in pod_of(submission)
    assert "kueue" not in str(parts)
    assert pod_of(plan(kind=kind, priority="high"))["priorityClassName"] == "high"


def test_spot_nodes_and_devices_are_for_the_workers_alone():
    submission = plan(nodes="2", gpus=8, spot=True, resources=["vpc.amazonaws.com/efa=4"], node_selector=["pool=gpu"])
    assert container_of(submission)["resources"]["limits"]["vpc.amazonaws.com/efa"] == "4"
    assert "cloud.google.com/gke-spot" in [toleration["key"] for toleration in pod_of(submission)["tolerations"]]
    server = submission.objects[1]["spec"]["template"]["spec"]
    assert "nodeSelector" not in server
    assert all(toleration["key"].startswith("node.kubernetes.io/") for toleration in server["tolerations"])
    assert server["containers"][0]["resources"]["limits"] == {"memory": "256Mi"}


@given(st.text("$(){}HOME app_id#,'\"\\\n", min_size=1, max_size=20) | st.just("${app_id}$(HOME)$$"))
def test_a_users_text_reaches_the_launcher_unchanged(text):
    submission = plan(f"track.wandb_project={text}", env=[f"NOTE={text}"], out=f"s3://b/{text}", kind="job")
    options = launcher_options(submission)
    assert (options.overrides, options.out) == ([f"track.wandb_project={text}"], f"s3://b/{text}")
    [note] = [entry["value"] for entry in container_of(submission)["env"] if entry["name"] == "NOTE"]
    assert as_the_kubelet_passes(note) == text


def test_a_config_file_travels_as_overrides_and_gives_the_same_config(tmp_path):
    from genk8s_trainers.family import find_family

    file = tmp_path / "settings.YAML"
    text = "train:\n  epochs: 3\n  global_batch: 1024\nsample: {cfg_scales: [1, 2]}\ntrack.wandb_project: 'a #b'\n"
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    sent = launcher_options(plan("train.steps=7", config=str(file))).overrides
    family = find_family("randar")
    assert family.resolve("main", None, sent) == family.resolve("main", file, ["train.steps=7"])
    # Although the main preset has this value too, a fork may not.
    assert "train.global_batch=1024" in sent


@pytest.mark.parametrize(("setting", "ports"), [("9500", [9500]), ("null", []), ("0", [])])
def test_the_declared_port_follows_the_setting(setting, ports):
    container = container_of(plan(f"metrics.port={setting}"))
    assert [port["containerPort"] for port in container.get("ports", [])] == ports


def test_a_patch_merges_by_name_and_cannot_hide_the_pods(tmp_path):
    file = tmp_path / "patch.yaml"
    file.write_text(
        "metadata: {labels: {team: a, genk8s.io/job: other}}\n"
        "spec:\n  enableServiceLinks: null\n  volumes: [{name: nfs, nfs: {server: s, path: /}}]\n"
        "  containers: [{name: worker, volumeMounts: [{name: nfs, mountPath: /nfs}]}, {name: side, image: s}]\n"
    )
    submission = plan(pod_patch=str(file), kind="job", out="/nfs/run")
    pod = submission.objects[0]["spec"]["template"]
    assert pod["metadata"]["labels"].items() >= {"team": "a", "genk8s.io/job": "r", "genk8s.io/role": "worker"}.items()
    assert [container["name"] for container in pod["spec"]["containers"]] == ["pytorch", "side"]
    assert [mount["mountPath"] for mount in container_of(submission)["volumeMounts"]] == ["/dev/shm", "/tmp", "/nfs"]
    assert "enableServiceLinks" not in pod["spec"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["spec:\r\n  priority: 5\r\n", '{\r\n\t"spec": {"priority": 5}\r\n}'])
def test_a_patch_is_read_as_people_save_it(tmp_path, encoding, text):
    (tmp_path / "patch").write_bytes(text.encode(encoding))
    assert read_patch(tmp_path / "patch") == {"spec": {"priority": 5}}


ALIASES = "spec:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spce: {}", "Did you mean 'spec'"),
        ("spec: 3", "key: value"),
        ("spec: {containers: [{name: pytorch}]}", "Ours is called worker"),
        ("spec: {containers: null}", "by name"),
        ("spec: {containers: [{name: worker, volumeMounts: 3}]}", "volumeMounts"),
        ("spec: {containers: [{name: worker, resources: {limits: {cpu: lots}}}]}", None),
        ("metadata: {labels: [a]}", "labels"),
        ("spec: {priority: .inf}", "not plain"),
        (ALIASES, "too many"),
    ],
    ids=range(9),
)
def test_a_bad_patch_is_refused_here_or_left_to_the_api_server(tmp_path, text, words):
    (tmp_path / "patch.yaml").write_text(text)
    if words is None:
        assert container_of(plan(pod_patch=str(tmp_path / "patch.yaml")))["resources"]["limits"] == {"cpu": "lots"}
        return
    with pytest.raises(UserError, match=words):
        plan(pod_patch=str(tmp_path / "patch.yaml"))


def test_a_namespace_without_a_platform_needs_image_and_out():
    with pytest.raises(UserError, match=r"no default image\. Pass --image"):
        plan(defaults=Defaults())
    with pytest.raises(UserError, match=r"no default bucket\. Pass --out"):
        plan(defaults=Defaults(), image="a")


def test_torchx_own_components_are_rendered_too():
    submission = plan_app(dist.ddp(m="train", j="2x4", image="mine", gpu=4), kind="job")
    job, service = submission.objects
    name = job["metadata"]["name"]
    assert job["spec"]["completions"] == 2
    assert pod_of(submission)["subdomain"] == service["metadata"]["name"] == name
    assert {"name": "MASTER_ADDR", "value": f"{name}-0.{name}"} in container_of(submission)["env"]
    assert "--rdzv_endpoint ${MASTER_ADDR:=localhost}:29500" in as_the_kubelet_passes(
        container_of(submission)["args"][1]
    )
    assert container_of(plan_app(utils.echo("${replica_id}", image="mine")))["args"] == ["$(GENK8S_INDEX)"]
