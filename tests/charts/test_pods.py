"""What makes pods fit into other people's clusters. Each case is also rendered by the job chart."""

import dataclasses
from unittest import mock

import pytest

from genk8s.operate import diagnosis
from genk8s.submission.checks.cluster import check_user
from genk8s.submission.checks.finding import Level
from genk8s.submission.checks.nodes import judge_rdma
from genk8s.submission.manifests import worker_template
from genk8s_trainers.config.data import DataConfig
from genk8s_trainers.data.streaming.cache import ShardCache
from tests.charts.test_job_chart import assert_routes_agree
from tests.cli.submission.plans import PLATFORM, container_of, plan, pod_of
from tests.cli.submission.test_checks import node

EFA = "vpc.amazonaws.com/efa"


def planned(*overrides, platform=(), **given):
    submission = plan(*overrides, defaults=dataclasses.replace(PLATFORM, **dict(platform)), **given)
    assert_routes_agree(submission)
    return submission


def variables(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


def rendezvous_of(submission):
    [job] = [each for each in submission.objects if (each["kind"], each["metadata"]["name"]) == ("Job", "r-rdzv")]
    return job["spec"]["template"]


@pytest.mark.parametrize("kind", ["pytorchjob", "job", "trainjob"])
def test_no_pod_has_a_sidecar_nor_on_openshift_a_fixed_id(kind):
    submission = planned(kind=kind, nodes="2", gpus=1, platform={"openshift": True})
    for pod in (worker_template(submission.objects), rendezvous_of(submission)):
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        assert set(pod["spec"]["securityContext"]) == {"runAsNonRoot", "fsGroupChangePolicy", "seccompProfile"}
    assert variables(rendezvous_of(submission)["spec"]["containers"][0])["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_only_a_pod_that_asks_for_no_gpu_in_any_way_has_them_hidden(tmp_path):
    (patch := tmp_path / "p").write_text("spec: {containers: [{name: worker, resources: {limits: {a.b/vgpu: 1}}}]}")
    for given, visible in [
        ({}, "void"),
        ({"gpus": 1}, None),
        ({"resources": ["nvidia.com/mig-1g.10gb=1"]}, None),
        ({"pod_patch": str(patch)}, None),
        ({"env": ["NVIDIA_VISIBLE_DEVICES=0"]}, "0"),
    ]:
        assert variables(container_of(planned(**given))).get("NVIDIA_VISIBLE_DEVICES") == visible


def test_the_platforms_endpoint_is_for_s3_alone_and_gives_way_to_the_jobs(tmp_path):
    own = {"AWS_ENDPOINT_URL": "http://own"}
    (patch := tmp_path / "p").write_text(
        "spec: {containers: [{name: worker, env: [{name: AWS_ENDPOINT_URL, value: 'http://own'}]}]}"
    )
    for given, expected in [
        ({}, {"AWS_ENDPOINT_URL_S3": PLATFORM.endpoint}),
        ({"env": ["AWS_ENDPOINT_URL=http://own"]}, own),
        ({"pod_patch": str(patch)}, own),
    ]:
        found = variables(container_of(planned(**given)))
        assert {name: value for name, value in found.items() if "ENDPOINT" in name} == expected


@pytest.mark.parametrize(
    ("overrides", "given", "requested", "cached"),
    [
        ([], {"gpus": 8}, 30, DataConfig().cache_gib),
        ([], {}, 3, 2),
        (["data.cache_gib=499.5"], {}, 510, 499.5),
        (["data.cache_gib=4"], {"gpus": 8}, 14, 4),
        (["data.cache_gib=500"], {"resources": ["ephemeral-storage=12Gi"]}, 12, 8),
        (["data.cache_gib=500"], {"env": ["GENK8S_CACHE=/volume"]}, 3, 500),
        ([], {"platform": {"request_disk": False}}, 0, 20),
    ],
)
def test_the_cache_keeps_within_the_disk_that_is_requested(monkeypatch, overrides, given, requested, cached):
    container = container_of(planned(*overrides, **given))
    assert container["resources"]["requests"].get("ephemeral-storage", "0Gi") == f"{requested}Gi"
    monkeypatch.setenv("GENK8S_DISK", str(requested * 2**30))
    monkeypatch.setenv("GENK8S_CACHE", variables(container).get("GENK8S_CACHE", "/tmp/.cache/genk8s"))
    wanted = float(overrides[0].partition("=")[2]) if overrides else DataConfig().cache_gib
    assert ShardCache("s3://a/b", "", int(wanted * 2**30), False).limit == cached * 2**30


@pytest.mark.parametrize(
    ("given", "platform", "devices", "locks"),
    [
        ({}, {}, "4", True),
        ({"resources": [f"{EFA}=1"]}, {}, "1", True),
        ({}, {"rdma_ipc_lock": False}, "4", False),
        ({"no_rdma": True}, {}, None, False),
        ({"nodes": "1"}, {}, None, False),
        ({"gpus": 0}, {}, None, False),
    ],
)
def test_the_platforms_rdma_goes_to_jobs_with_gpus_on_several_nodes(given, platform, devices, locks):
    platform = platform | {"rdma_resources": {EFA: "4"}}
    container = container_of(planned(platform=platform, **{"nodes": "1:2", "gpus": 8} | given))
    assert container["resources"].get("limits", {}).get(EFA) == devices
    assert ("add" in container["securityContext"]["capabilities"]) == locks


@pytest.mark.parametrize(
    ("offered", "given", "level", "words"),
    [
        ({EFA: "32"}, {}, Level.WARNING, f"--resource {EFA}=16 --ipc-lock"),
        ({"rdma/hca_shared_devices_a": "1k"}, {}, Level.WARNING, "--resource rdma/hca_shared_devices_a=1 "),
        ({"nvidia.com/hostdev": "8"}, {}, Level.WARNING, "jobs.rdma.resources"),
        ({EFA: "32"}, {"resources": [f"{EFA}=1"]}, Level.OK, EFA),
        ({EFA: "32"}, {"node_selector": ["pool=other"]}, None, ""),
        ({EFA: "32"}, {"gpus": 0}, None, ""),
        ({EFA: "0", "example.com/processor": "1", "example.com/ibm-card": "1"}, {}, None, ""),
    ],
)
def test_submit_says_when_nodes_offer_rdma_and_the_job_asks_for_none(offered, given, level, words):
    (fast := node(8))["status"]["allocatable"] |= offered
    findings = list(judge_rdma([node(), fast], pod_of(plan(nodes="2", **{"gpus": 4} | given))))
    assert [(finding.level, words in finding.message) for finding in findings] == [(level, True)] * bool(level)


def test_openshift_is_named_before_a_job_and_after_its_refusal():
    namespace = {"metadata": {"annotations": {"openshift.io/sa.scc.uid-range": "1000680000/10000"}}}
    cluster = mock.Mock(**{"get.return_value": namespace})
    [finding] = check_user(cluster, worker_template(plan().objects))
    assert "--set openshift=true" in finding.message
    fitting = plan(defaults=dataclasses.replace(PLATFORM, openshift=True))
    assert not list(check_user(cluster, worker_template(fitting.objects)))
    event = (
        'pods "r-0" is forbidden: unable to validate against any security context constraint: [provider restricted-v2: '
        ".containers[0].runAsUser: Invalid value: 1000: must be in the ranges: [1000680000, 1000689999]]"
    )
    assert "--set openshift=true" in diagnosis._refusal(mock.Mock(**{"latest_event.return_value": event}), ["r"])
