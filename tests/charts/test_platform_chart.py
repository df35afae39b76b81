import base64
import dataclasses
import itertools
from unittest import mock

import pytest

from genk8s.submission.defaults import Defaults, camel_case
from genk8s_trainers import __version__
from tests.charts.rendering import helm_template, render

EVERYTHING = """
bucket: s3://team/ml
endpoint: https://s3.example.com
region: eu-north-1
image: {registry: registry.example.com/team, tag: 20260101, pullSecrets: [registry]}
credentials: {existingSecret: keys}
serviceAccount: {name: trainer, annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::1:role/a"}}
researchers: {users: [a@example.com], groups: [ml], serviceAccounts: [ci]}
openshift: true
jobs:
  {kind: job, queue: q, nodeSelector: {gpu: true}, tolerations: [{key: a}], autoscaling: true, scrapeAnnotations: true,
   requestDisk: false, rdma: {resources: {vpc.amazonaws.com/efa: 4}, ipcLock: false}}
rendezvous: {nodeSelector: {generation: 20000000}, tolerations: [{key: b}]}
networkPolicy: {enabled: false}
"""


def defaults_in(objects):
    return Defaults.read(mock.Mock(**{"get.return_value": objects["ConfigMap", "genk8s-defaults"]}))


def test_submit_reads_every_default_that_the_chart_publishes():
    objects = render("genk8s", values=EVERYTHING)
    assert defaults_in(objects) == Defaults(
        bucket="s3://team/ml",
        endpoint="https://s3.example.com",
        region="eu-north-1",
        image_registry="registry.example.com/team",
        image_tag="20260101",
        secret="keys",
        service_account="trainer",
        supervisor_account="genk8s-supervisor",
        kind="job",
        queue="q",
        pull_secrets=["registry"],
        node_selector={"gpu": "true"},
        tolerations=[{"key": "a"}],
        rendezvous_node_selector={"generation": "20000000"},
        rendezvous_tolerations=[{"key": "b"}],
        rdma_resources={"vpc.amazonaws.com/efa": "4"},
        rdma_ipc_lock=False,
        request_disk=False,
        openshift=True,
        network_policy=False,
        scrape_annotations=True,
        autoscaling=True,
    )
    known = {camel_case(field.name) for field in dataclasses.fields(Defaults)}
    assert set(objects["ConfigMap", "genk8s-defaults"]["data"]) == known | {"formatVersion"}
    assert objects["ServiceAccount", "trainer"]["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].endswith("/a")
    subjects = objects["RoleBinding", "genk8s-researcher"]["subjects"]
    assert {subject["name"] for subject in subjects} == {"a@example.com", "ml", "ci"}
    assert "Secret" not in {kind for kind, _ in objects}


def test_with_no_values_it_closes_the_rendezvous_and_binds_nobody():
    objects = render("genk8s")
    assert defaults_in(objects) == Defaults(
        image_tag=__version__, service_account="genk8s", supervisor_account="genk8s-supervisor", kind="pytorchjob"
    )
    policy = objects["NetworkPolicy", "genk8s-rendezvous"]["spec"]
    assert policy == {"podSelector": {"matchLabels": {"genk8s.io/role": "rendezvous"}}, "policyTypes": ["Ingress"]}
    assert not {"ClusterRole", "Secret", "Deployment"} & {kind for kind, _ in objects}
    assert [name for kind, name in objects if kind == "RoleBinding"] == ["genk8s-supervisor"]


def test_the_supervisor_may_do_nothing_that_a_researcher_may_not():
    objects = render("genk8s", values=EVERYTHING)

    def rights(subject):
        bindings = [item for item in objects.values() if subject in [one["name"] for one in item.get("subjects", ())]]
        rules = [
            rule for item in bindings for rule in objects[item["roleRef"]["kind"], item["roleRef"]["name"]]["rules"]
        ]
        return {
            right
            for rule in rules
            if "resourceNames" not in rule
            for right in itertools.product(rule["apiGroups"], rule["resources"], rule["verbs"])
        }

    assert rights("genk8s-supervisor") < rights("ml")
    assert {verb for *_, verb in rights("genk8s-supervisor")} == {"get", "list", "patch"}
    assert not rights("trainer")
    without = render("genk8s", "--set", "supervisor.enabled=false", values=EVERYTHING)
    assert "genk8s-supervisor" not in str(without)


def test_the_researcher_reads_one_secret_and_enters_no_pod():
    rules = render("genk8s", values=EVERYTHING)["Role", "genk8s-researcher"]["rules"]
    assert [rule for rule in rules if "secrets" in rule["resources"]] == [
        {"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["keys"], "verbs": ["get"]}
    ]
    assert not {"*", "pods/exec", "roles", "rolebindings"} & {name for rule in rules for name in rule["resources"]}


def test_given_keys_become_the_secret():
    objects = render("genk8s", "--set", "credentials.accessKeyId=id,credentials.secretAccessKey=a/b+c")
    data = objects["Secret", defaults_in(objects).secret]["data"]
    assert {name: base64.b64decode(value) for name, value in data.items()} == {
        "AWS_ACCESS_KEY_ID": b"id",
        "AWS_SECRET_ACCESS_KEY": b"a/b+c",
    }


def test_its_own_s3_server_supplies_the_bucket_and_random_keys():
    first, second = (render("genk8s", "--set", "s3.enabled=true,image.registry=r") for _ in range(2))
    defaults = defaults_in(first)
    assert (defaults.bucket, defaults.endpoint) == ("s3://genk8s", "http://genk8s-s3.ml.svc:9000")
    assert first["Secret", defaults.secret]["data"] != second["Secret", defaults.secret]["data"]


def test_its_own_pods_run_our_images_without_a_sidecar_and_on_openshift_without_ids():
    objects = render("genk8s", "--set", "s3.enabled=true,image.registry=r/,openshift=true")
    pods = {"s3": objects["Deployment", "genk8s-s3"]["spec"]["template"], "randar": objects["Pod", "genk8s-test"]}
    for image, pod in pods.items():
        assert pod["spec"]["containers"][0]["image"] == f"r/genk8s-{image}:{__version__}"
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        assert not {"runAsUser", "runAsGroup", "fsGroup"} & set(pod["spec"]["securityContext"])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("buckte: s3://a", "buckte"),
        ("image: {tga: a}", "tga"),
        ("jobs: {tolerations: [{kye: a}]}", "kye"),
        ("jobs: {kind: jbo}", "/jobs/kind"),
        ("bucket: my-bucket", "/bucket"),
        ("image: {tag: 1.10}", "/image/tag"),
        ("credentials: {accessKeyId: a}", "go together"),
        ("credentials: {existingSecret: a, accessKeyId: a, secretAccessKey: b}", "alternatives"),
        ("s3: {enabled: true}", "make push"),
        ("{s3: {enabled: true, image: a}, endpoint: 'http://a'}", "two S3 servers"),
    ],
)
def test_a_mistake_fails_the_render_and_is_named(values, words):
    result = helm_template("genk8s", values=values)
    assert result.returncode == 1
    assert words in result.stderr
