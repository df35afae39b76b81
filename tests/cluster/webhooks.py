"""Stand-ins for the admission webhooks of Kubeflow Trainer and Kueue, which the real API server calls."""

import base64
import contextlib
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.cluster import kueue
from tests.cluster.api import RefusedError
from tests.cluster.researcher import NODE_IP
from tests.support.programs import wait_for


class Review(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        response = {"uid": request["uid"], "allowed": True}
        try:
            self.check(request["object"])
            if request["operation"] == "CREATE" and (changes := list(self.defaults(request["object"]))):
                response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(changes).encode()).decode()}
        except RefusedError as refusal:
            response |= {"allowed": False, "status": {"message": str(refusal)}}
        content = json.dumps(review | {"response": response}).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def check(self, manifest):
        """Trainer refuses to create or change a TrainJob without its runtime, even only to lift a finalizer."""
        spec, annotations = manifest["spec"], manifest["metadata"].get("annotations", {})
        if manifest["kind"] == "TrainJob":
            if not self.server.api.get("trainingruntimes", self.server.namespace, spec["runtimeRef"]["name"]):
                raise RefusedError("specified trainingRuntime must be created before the TrainJob is created")
        elif kueue.LEAST in annotations and spec["suspend"] and int(annotations[kueue.LEAST]) >= spec["parallelism"]:
            raise RefusedError(f"{kueue.LEAST} should be between 0 and {spec['parallelism'] - 1}")

    def defaults(self, manifest):
        labels = manifest["metadata"].get("labels", {})
        if kueue.QUEUE not in labels and self.server.api.get("localqueues", self.server.namespace, "default"):
            labels[kueue.QUEUE] = "default"
            yield {"op": "add", "path": "/metadata/labels", "value": labels}
        if kueue.QUEUE in labels:
            yield {"op": "add", "path": "/spec/suspend", "value": True}
        if manifest["kind"] == "TrainJob":
            own = {"manager": kueue.MANAGER, "trainingRuntimeSpec": {"template": {"spec": {}}}}
            patches = [*manifest["spec"].get("runtimePatches", ()), own]
            yield {"op": "add", "path": "/spec/runtimePatches", "value": patches}


@contextlib.contextmanager
def webhooks(api, namespace, folder):
    key, certificate = folder / "webhook.key", folder / "webhook.crt"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "1",
        "-subj",
        "/CN=webhook",
    ]
    command += ["-addext", f"subjectAltName=IP:{NODE_IP}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer((NODE_IP, 0), Review) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.api, server.namespace = api, namespace
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        rule = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": [*kueue.INTEGRATIONS]}
        hook = {
            "name": "stand-in.example.com",
            "clientConfig": {
                "url": f"https://{NODE_IP}:{server.server_port}",
                "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
            },
            "rules": [rule | {"operations": ["CREATE", "UPDATE"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }
        api.create("mutatingwebhookconfigurations", None, {"metadata": {"name": namespace}, "webhooks": [hook]})
        try:
            wait_for(lambda: _is_called(api, namespace), "the webhook", pause=0.2)
            yield
        finally:
            api.delete("mutatingwebhookconfigurations", None, namespace)
            server.shutdown()


def _is_called(api, namespace):
    pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}}
    trial = {"metadata": {"name": "trial", "labels": {kueue.QUEUE: "any"}}, "spec": {"template": pod}}
    return api.request("POST", api.url("jobs", namespace), json=trial, params={"dryRun": "All"})["spec"]["suspend"]
