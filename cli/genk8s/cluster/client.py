"""A client for one namespace of a cluster. Objects are plain dictionaries, and API errors become one-line messages."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from genk8s_trainers.errors import Genk8sError, UserError, unknown

KubeObject = dict[str, Any]

_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_VERBS = {"GET": "read", "POST": "create", "PATCH": "change", "DELETE": "delete"}


@dataclasses.dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if self.group else f"/api/{self.api_version}"


PYTORCH_JOB = Resource("kubeflow.org/v1", "PyTorchJob", "pytorchjobs")
JOB = Resource("batch/v1", "Job", "jobs")
TRAIN_JOB = Resource("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs")
TRAINING_RUNTIME = Resource("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", "trainingruntimes")
SERVICE = Resource("v1", "Service", "services")
NETWORK_POLICY = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
POD = Resource("v1", "Pod", "pods")
EVENT = Resource("v1", "Event", "events")
CONFIG_MAP = Resource("v1", "ConfigMap", "configmaps")
SECRET = Resource("v1", "Secret", "secrets")
SERVICE_ACCOUNT = Resource("v1", "ServiceAccount", "serviceaccounts")
VOLUME_CLAIM = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
NODE = Resource("v1", "Node", "nodes", namespaced=False)
_ACCESS_REVIEW = Resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", False)

WORKLOADS = {"pytorchjob": PYTORCH_JOB, "job": JOB, "trainjob": TRAIN_JOB}
"""The resource that each value of `--kind` stands for."""
JOB_PARTS = (*WORKLOADS.values(), TRAINING_RUNTIME, SERVICE, NETWORK_POLICY)
"""Every kind of object that a submission creates."""


class NoClusterError(UserError):
    """There is no usable kubeconfig, or the server that it names does not answer."""


class RefusedError(UserError):
    """The API server understood a request and said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def resource_of(manifest: KubeObject) -> Resource:
    return next(resource for resource in JOB_PARTS if resource.kind == manifest["kind"])


class Cluster:
    def __init__(self, namespace: str | None = None, context: str | None = None, timeout: float = 20.0) -> None:
        """Read the kubeconfig, or in a pod its service account. No request is made yet."""
        self.api, own_namespace = _connect(context)
        self.namespace = namespace or own_namespace
        self.context = context
        self._timeout = timeout
        check_namespace(self.namespace)

    def get(self, resource: Resource, name: str) -> KubeObject | None:
        """Return the object, or None if it does not exist or its kind is not installed."""
        return self._unless_missing("GET", self.path(resource, name))

    def find(self, resource: Resource, labels: str = "", fields: str = "") -> list[KubeObject]:
        """The objects that match a label and a field selector; none if the kind is not installed."""
        found = self._unless_missing("GET", self.path(resource), {"labelSelector": labels, "fieldSelector": fields})
        kind = {"apiVersion": resource.api_version, "kind": resource.kind}
        return [kind | item for item in found["items"] or []] if found else []

    def create(self, manifest: KubeObject) -> KubeObject:
        return self._json("POST", self.path(resource_of(manifest)), {"fieldValidation": "Strict"}, manifest)

    def try_out(self, manifest: KubeObject) -> list[str]:
        """Have the server validate and admit an object without storing it. Returns its warnings."""
        query = {"fieldValidation": "Strict", "dryRun": "All"}
        response = self.request("POST", self.path(resource_of(manifest)), query, manifest)
        response.drain_conn()
        warnings = (re.sub(r'^\d+ \S+ "|"$', "", header) for header in response.headers.getlist("Warning"))
        return [one_line(warning.replace('\\"', '"')) for warning in warnings]

    def preview(self, manifest: KubeObject) -> KubeObject:
        """The object as the cluster's webhooks would change it. Nothing is stored."""
        return self._json("POST", self.path(resource_of(manifest)), {"dryRun": "All"}, manifest)

    def patch(self, resource: Resource, name: str, change: KubeObject) -> KubeObject:
        """Apply a JSON merge patch."""
        return self._json("PATCH", self.path(resource, name), body=change)

    def delete(self, resource: Resource, name: str, propagation: str = "Background") -> None:
        """Remove an object and what it owns. It is not an error if the object is already gone."""
        self._unless_missing("DELETE", self.path(resource, name), {"propagationPolicy": propagation})

    def force_delete(self, pod: str) -> None:
        """Remove a pod's object without waiting for its node to confirm that it has stopped."""
        self._unless_missing("DELETE", self.path(POD, pod), {"gracePeriodSeconds": "0"})

    def serves(self, resource: Resource) -> bool:
        """Whether the kind is installed."""
        listing = self._unless_missing("GET", resource.root)
        return listing is not None and any(entry["name"] == resource.plural for entry in listing["resources"])

    def allows(self, verb: str, resource: Resource, subresource: str = "") -> bool:
        attributes = {"verb": verb, "group": resource.group, "resource": resource.plural, "subresource": subresource}
        if resource.namespaced:
            attributes["namespace"] = self.namespace
        review = self._json("POST", self.path(_ACCESS_REVIEW), body={"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    def path(self, resource: Resource, name: str | None = None) -> str:
        scope = f"/namespaces/{self.namespace}" if resource.namespaced else ""
        return f"{resource.root}{scope}/{resource.plural}" + ("" if name is None else f"/{quote(name, safe='')}")

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: KubeObject | None = None,
        endless: bool = False,
    ) -> Any:
        """The unread urllib3 response. An `endless` one, such as a followed log, may stay silent for any time."""
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            return self.api.call_api(
                path,
                method,
                query_params=[(key, value) for key, value in (query or {}).items() if value not in ("", None)],
                header_params={"Accept": "application/json, */*", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                _preload_content=False,
                _request_timeout=(self._timeout, None if endless else self._timeout),
            )
        except ApiException as error:
            if not error.status:
                raise self._unreachable(error.reason) from None
            raise explain_refusal(error.status, _message(error), _VERBS[method], self.namespace) from None
        except (HTTPError, OSError) as error:
            raise self._unreachable(getattr(error, "reason", None) or error) from None

    def _json(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, body: KubeObject | None = None
    ) -> KubeObject:
        from urllib3.exceptions import HTTPError

        response = self.request(method, path, query, body)
        try:
            answer: KubeObject = json.loads(response.data)
        except HTTPError as error:
            raise self._unreachable(error) from None
        except ValueError:
            raise self._unreachable("what answers there is not a Kubernetes API server") from None
        return answer

    def _unless_missing(self, method: str, path: str, query: Mapping[str, Any] | None = None) -> KubeObject | None:
        try:
            return self._json(method, path, query)
        except RefusedError as error:
            if error.status != 404:
                raise
            return None

    def _unreachable(self, reason: object) -> NoClusterError:
        cause = one_line(re.sub(r"^.*(\[Errno -?\d+\] |object at 0x\w+>[:,] )", "", str(reason)))
        return NoClusterError(
            f"Cannot reach the cluster at {self.api.configuration.host}: {cause}. Check your network and --context."
        )


def check_namespace(namespace: str) -> None:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
        raise UserError(f"{namespace[:80]!r} cannot name a namespace. Check --namespace.")


def explain_refusal(status: int, message: str, verb: str, namespace: str) -> Genk8sError:
    """Turn the API server's answer into its cause and its fix."""
    message = one_line(message)
    if status == 401:
        text = "The cluster does not accept your credentials. Log in again, or choose another --context."
    elif quota := re.search(r"(exceeded|failed) quota: (.*)", message):
        text = f"A quota of namespace {namespace} is in the way: {quota[2]}. Ask for less, or cancel another job."
    elif "failed calling webhook" in message:
        text = f"An admission webhook does not answer: {message}. Ask the administrator whether its operator runs."
    elif "denied the request" in message or "denied request" in message:
        text = f"A policy of the cluster refuses this: {message}. Change what it names, or ask the administrator."
    elif status == 403 and (denial := re.search(r'User "(.*?)" cannot (\w+) resource "(.*?)"', message)):
        text = (
            f"{denial[1]} may not {denial[2]} {denial[3]} in namespace {namespace}. "
            "Check --namespace, or ask the administrator for the role genk8s-researcher."
        )
    elif status == 404 and message.startswith("namespaces "):
        text = f"There is no namespace {namespace}. Check --namespace."
    elif status == 409 and "already exists" in message:
        text = f"{message} in namespace {namespace}. Choose another --name, or remove it with `genk8s cancel`."
    elif status == 409:
        text = f"Someone else changed it meanwhile: {message}. Try again."
    elif status >= 500 or status == 429:
        return Genk8sError(f"The cluster failed to {verb} it ({status}): {message}. Try again.")
    else:
        text = f"The cluster refuses to {verb} it: {message}."
    return RefusedError(text, status)


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (ValueError, TypeError, KeyError):
        return str(error.reason)


def one_line(text: str, longest: int = 600) -> str:
    return " ".join(text.split())[:longest].rstrip(".")


def kubeconfig_files() -> list[str]:
    paths = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return [str(Path(path).expanduser()) for path in paths if path and Path(path).expanduser().is_file()]


def _connect(context: str | None) -> tuple[Any, str]:
    """An API client, and the namespace that the kubeconfig or the pod names."""
    files = kubeconfig_files()
    if not files and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        place = os.environ.get("KUBECONFIG") or "~/.kube/config"
        raise NoClusterError(f"There is no kubeconfig at {place}. Set KUBECONFIG to your cluster's file.")

    # The kubernetes package is slow to import, and most commands never need it.
    from kubernetes import client, config

    settings = client.Configuration()
    joined = os.pathsep.join(files)
    try:
        if files:
            loader = config.kube_config._get_kube_config_loader(filename=joined, active_context=context)
            loader.load_and_set(settings)
            namespace = loader.current_context["context"].get("namespace") or "default"
        else:
            config.load_incluster_config(settings)
            namespace = _POD_NAMESPACE_FILE.read_text().strip()
    except Exception as error:  # The loader lets through whatever a malformed file causes.
        if context and f"name {context} in" in str(error) and "contexts" in str(error):
            merged = config.kube_config.KubeConfigMerger(joined).config
            raise unknown("context", context, [entry["name"] for entry in merged["contexts"].value]) from None
        # Other errors may quote the file, and with it a token.
        cause = one_line(str(error)) if isinstance(error, config.ConfigException) else "it is malformed"
        raise NoClusterError(
            f"Cannot use the kubeconfig {joined or 'of this pod'}: {cause}. Correct it, or choose a --context."
        ) from None
    settings.retries = 0
    return client.ApiClient(settings), namespace
