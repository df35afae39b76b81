import dataclasses
import random

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from genk8s.submission import helm, manifests
from genk8s.submission.defaults import Defaults
from tests.charts.rendering import ANYWHERE, by_name, helm_template, render
from tests.cli.submission.plans import PLATFORM, SUPERVISED, as_the_kubelet_passes, plan

BUSY_PLATFORM = dataclasses.replace(
    PLATFORM,
    supervisor_account="genk8s-supervisor",
    kind="job",
    queue="shared",
    pull_secrets=["registry"],
    node_selector={"pool": "gpu", "zone": "a"},
    tolerations=[{"key": "team", "operator": "Exists"}],
    rendezvous_node_selector={"pool": "system"},
    rendezvous_tolerations=[{"key": "system", "operator": "Exists", "tolerationSeconds": 20000000}],
    rdma_resources={"rdma/ib": "2", "hugepages-2Mi": "1Gi"},
    openshift=True,
    network_policy=False,
    scrape_annotations=True,
)
PATCH = """
metadata: {labels: {team: a, genk8s.io/job: other}, annotations: {note: "1e-4"}}
spec:
  activeDeadlineSeconds: 20000000
  enableServiceLinks: true
  automountServiceAccountToken: null
  securityContext: {runAsNonRoot: false, fsGroup: 0}
  tolerations: []
  volumes: [{name: scratch, emptyDir: {sizeLimit: 1Gi}}, {name: nfs, nfs: {server: s, path: /}}]
  containers:
  - {name: side, image: side}
  - {name: worker, env: [{name: B, value: b}, {name: A, value: ""}], terminationMessagePolicy: null}
"""
CHOICES = {
    "overrides": [
        ["train.steps=20000000", "optim.lr=1e-4"],
        ["metrics.port=null"],
        ["metrics.port=9500"],
        ["data.cache_gib=99.5"],
    ],
    "defaults": [
        BUSY_PLATFORM,
        dataclasses.replace(BUSY_PLATFORM, rdma_ipc_lock=False, request_disk=False),
        dataclasses.replace(PLATFORM, endpoint="", secret="", service_account="", image_tag=""),
    ],
    "kind": ["pytorchjob", "job", "trainjob"],
    "preset": ["demo", "main"],
    "name": ["y", "null", "a" * 46],
    "nodes": ["4", "1:3", "2:5"],
    "gpus": [1, 8],
    "procs": [1],
    "image": ["localhost:5000/a:1234567890", "a@sha256:" + "0" * 64],
    "out": ["s3://other//a/", "s3://other/$(HOME) {{ x }}"],
    "cpu": ["16", "0.5", "500m"],
    "memory": ["64Gi", "1.5T"],
    "env": [["A=1,2", "Z=", "y=n"], ["AWS_ENDPOINT_URL=", "GENK8S_ADDRESS=::1", "T=089"]],
    "volumes": [["data:/data:ro"], ["b:/b", "a:/a", "b:/c:ro"]],
    "grace": [3, 20000000],
    "secrets": [["wandb", "s3"], ["123"]],
    "service_account": ["mine"],
    "pull_secrets": [["registry", "other"]],
    "node_selector": [["pool=h100", "spot=true", "generation=20000000"], ["zone="]],
    "tolerations": [["a", "b=1:NoExecute"]],
    "spot": [True],
    "queue": ["research", "1"],
    "priority": ["high"],
    "resources": [["vpc.amazonaws.com/efa=4", "hugepages-2Mi=5Gi"], ["rdma/ib=1", "ephemeral-storage=20000000"]],
    "ipc_lock": [True, False],
    "no_rdma": [True, False, False],
    "pod_patch": [PATCH],
}


def assert_routes_agree(submission):
    by_chart = by_name(yaml.load_all(helm.template(submission.job), yaml.CSafeLoader))
    assert by_chart == by_name(submission.objects)
    assert by_chart == by_name(yaml.load_all(manifests.to_yaml(submission.objects), yaml.CSafeLoader))


@pytest.mark.parametrize("seed", range(60))
def test_the_chart_and_torchx_make_the_same_objects(seed, tmp_path):
    chance = random.Random(seed)
    chosen = {name: chance.choice(values) for name, values in CHOICES.items() if chance.random() < seed / 59}
    if "pod_patch" in chosen:
        (tmp_path / "patch.yaml").write_text(chosen["pod_patch"])
        chosen["pod_patch"] = str(tmp_path / "patch.yaml")
    assert_routes_agree(plan(*chosen.pop("overrides", ()), **chosen))


@pytest.mark.parametrize("kind", [None, "pytorchjob", "trainjob"])
@pytest.mark.parametrize(
    "given",
    [
        {"after": ["a/1", "b/2"], "env": ["A=1"], "volumes": ["data:/data"], "secrets": ["wandb"]},
        {"after": ["a/1"], "queue": "research", "priority": "high"},
        {"queue": "research"},
        {"gpus": 8},
        {"gpus": 8, "patience": 0},
        {"patience": 20000000},
    ],
    ids=range(6),
)
def test_they_agree_on_the_supervisor(kind, given):
    assert_routes_agree(plan(defaults=SUPERVISED, nodes="2:3", kind=kind, **given))


@settings(max_examples=30)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("$(){}#:-'\"\\\n\r\t ")))
@example("a\n---\nb: c\n")
@example("\n  indented \n\n")
@example("<no value>")
@example("\x7f\x85\u2028\ufeff\U0001f600")
@example("2026-01-01")
def test_they_agree_on_any_text(text):
    assert_routes_agree(plan(f"track.wandb_project={text}", env=[f"NOTE={text}"], kind="job", nodes="2"))


def test_the_chart_by_itself_makes_what_submit_makes():
    submission = plan(defaults=Defaults(), nodes="4", gpus=8, image="a/b:1", out="s3://bucket/run")
    flags = ["--set", "family=randar,nodes=4,gpus=8", "--set-string", f"jobId={submission.job.job_id}"]
    assert render("genk8s-job", *ANYWHERE, *flags) == by_name(submission.objects)


def worker_of(objects):
    return objects["PyTorchJob", "r"]["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]


FROM_A_FILE = """
platform: {imageRegistry: r, imageTag: 20260101, bucket: "s3://b"}
overrides: [train.steps=20000000, optim.lr=1e-4, "track.wandb_project=a,b $(HOME) {{ x }}"]
env: {BIG: 20000000, SMALL: "1e-4", TEXT: "a,b $(HOME) {{ x }}"}
"""
FROM_FLAGS = [
    "--set=platform.imageRegistry=r,platform.imageTag=20260101,platform.bucket=s3://b",
    "--set=overrides={train.steps=20000000,optim.lr=1e-4}",
    r"--set=overrides[2]=track.wandb_project=a\,b $(HOME) {{ x }}",
    r"--set=env.BIG=20000000,env.SMALL=1e-4,env.TEXT=a\,b $(HOME) {{ x }}",
]


@pytest.mark.parametrize(("flags", "values"), [([], FROM_A_FILE), (FROM_FLAGS, "")], ids=["file", "flags"])
def test_awkward_values_reach_the_container_unchanged(flags, values):
    worker = worker_of(render("genk8s-job", *flags, values=values))
    assert worker["image"] == "r/genk8s-randar:20260101"
    arguments = [as_the_kubelet_passes(argument) for argument in worker["args"][3:6]]
    assert arguments == ["train.steps=20000000", "optim.lr=1e-4", "track.wandb_project=a,b $(HOME) {{ x }}"]
    env = {entry["name"]: as_the_kubelet_passes(entry["value"]) for entry in worker["env"] if "value" in entry}
    assert env.pop("NVIDIA_VISIBLE_DEVICES") == "void"
    assert env == {"BIG": "20000000", "SMALL": "1e-4", "TEXT": "a,b $(HOME) {{ x }}", "GENK8S_BUCKET": "s3://b"}


def test_all_objects_of_an_installation_share_one_new_id():
    ids = [
        {item["metadata"]["annotations"]["genk8s.io/job-id"] for item in objects.values()}
        for objects in (render("genk8s-job", *ANYWHERE, "--set", "nodes=2") for _ in range(2))
    ]
    assert len(ids[0]) == len(ids[1]) == 1
    assert ids[0] != ids[1]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("gpu: 8", "gpu"),
        ("platform: {buckte: a}", "buckte"),
        ("tolerations: [{key: a, efect: NoSchedule}]", "efect"),
        ("volumes: [{claim: a, path: /a, readonly: true}]", "readonly"),
        ("podPatch: {spce: {}}", "spce"),
        ("podPatch: {spec: {containers: [{name: pytorch}]}}", "Ours is called worker"),
        ("kind: jbo", "/kind"),
        ("family: randr", '"randr"'),
        ("preset: deme", '"deme"'),
        ("overrides: [train.stpes=3]", '"train.stpes"'),
        ("overrides: [--out=elsewhere]", "/overrides/0"),
        ('nodes: "4:2"', "MIN:MAX"),
        ("after: [a]", "supervisor account"),
        ("{after: [r], platform: {supervisorAccount: s}}", "cannot wait for itself"),
        ("nodes: 0", "/nodes"),
        ("memory: 64", "/memory"),
        ("env: {LR: 1e-4}", "/env/LR"),
        ("env: {HF_TOKEN: a}", "Secret"),
        ("{gpus: 1, procs: 2}", "more than the 1 GPUs"),
        ("volumes: [{claim: a, path: /tmp}]", "already mounted"),
    ],
)
def test_a_mistake_fails_the_render_and_is_named(values, words):
    result = helm_template("genk8s-job", *ANYWHERE, values=values)
    assert result.returncode == 1
    assert words in result.stderr


def test_what_only_the_platform_or_a_volume_can_give_is_asked_for():
    assert "no default image" in helm_template("genk8s-job").stderr
    assert "no default bucket" in helm_template("genk8s-job", "--set", "image=a").stderr
    assert "lost with its pod" in helm_template("genk8s-job", "--set", "image=a,out=/data/run").stderr
    assert render("genk8s-job", "--set", "image=a,out=/data/run,volumes[0].claim=a,volumes[0].path=/data")
    assert "cannot name a job" in helm_template("genk8s-job", *ANYWHERE, name="1.run").stderr
