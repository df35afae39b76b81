"""A plain client for the local cluster, which shares no code with the product's."""

import json
from pathlib import Path

import requests
import yaml

from tests.support.programs import wait_for

GROUPS = {
    "jobs": "apis/batch/v1",
    "pytorchjobs": "apis/kubeflow.org/v1",
    "trainjobs": "apis/trainer.kubeflow.org/v1alpha1",
    "trainingruntimes": "apis/trainer.kubeflow.org/v1alpha1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    **dict.fromkeys(("rolebindings", "clusterroles", "clusterrolebindings"), "apis/rbac.authorization.k8s.io/v1"),
    "customresourcedefinitions": "apis/apiextensions.k8s.io/v1",
    "mutatingwebhookconfigurations": "apis/admissionregistration.k8s.io/v1",
    **dict.fromkeys(("workloads", "localqueues", "clusterqueues", "resourceflavors"), "apis/kueue.x-k8s.io/v1beta2"),
}


class RefusedError(Exception):
    pass


def owner_of(manifest):
    owner = {key: manifest[key] for key in ("apiVersion", "kind")}
    owner |= {key: manifest["metadata"][key] for key in ("name", "uid")}
    return owner | {"controller": True, "blockOwnerDeletion": True}


class Api:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster = config["clusters"][0]["cluster"]
        self.server = cluster["server"]
        self.authority = str(Path(kubeconfig).parent / cluster["certificate-authority"])
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.verify = self.authority
        self.session.headers["Authorization"] = f"Bearer {config['users'][0]['user']['token']}"

    def url(self, plural, namespace=None, name=None):
        parts = [self.server, GROUPS.get(plural, "api/v1"), namespace and f"namespaces/{namespace}", plural, name]
        return "/".join(filter(None, parts))

    def request(self, method, url, allow=(), **options):
        response = self.session.request(method, url, timeout=60, **options)
        if response.status_code in allow:
            return None
        if not response.ok:
            raise RefusedError(response.json()["message"])
        return response.json()

    def get(self, plural, namespace, name):
        return self.request("GET", self.url(plural, namespace, name), allow=[404])

    def list(self, plural, namespace=None, selector=None):
        found = self.request("GET", self.url(plural, namespace), [404], params={"labelSelector": selector})
        return found["items"] if found else []

    def create(self, plural, namespace, body, allow=()):
        return self.request("POST", self.url(plural, namespace), json=body, allow=allow)

    def patch(self, plural, namespace, name, body):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", self.url(plural, namespace, name), [404], data=json.dumps(body), headers=headers)

    def delete(self, plural, namespace, name, **options):
        self.request("DELETE", self.url(plural, namespace, name), [404], params=options)

    def define(self, crd):
        """Install a CRD, and wait until it is served."""
        self.create("customresourcedefinitions", None, crd, allow=[409])
        url = self.url(crd["spec"]["names"]["plural"])
        wait_for(lambda: self.request("GET", url, [404, 429]), crd["metadata"]["name"])

    def watch(self, plural, namespace):
        """Yield once for each change, until the server ends the watch."""
        with self.session.get(self.url(plural, namespace), params={"watch": "true"}, stream=True) as response:
            yield from response.iter_lines(chunk_size=None)
