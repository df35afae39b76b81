"""A researcher's researcher: a `restricted` namespace with the platform installed, and a user who has only its role."""

import contextlib
import json
import os
import subprocess
import sys
import uuid

import yaml

from genk8s.cluster.client import Cluster
from genk8s.operate.job import find_job
from genk8s.operate.status import status_of
from tests.support.programs import ROOT, genk8s, program, running, wait_for

NODE_IP = "10.244.0.1"
SECONDS = 360
"""The longest wait for anything. A pod starts in 10 s on idle cores, and may take many times that on busy ones."""
SMALL = ["--gpus", "0", "--cpu", "50m"]
JOB_OBJECTS = ("pytorchjobs", "trainjobs", "trainingruntimes", "jobs", "pods", "services", "networkpolicies")


class Researcher:
    """`api` and `helm` act as the administrator, everything else as the researcher."""

    def __init__(self, api, folder, store):
        self.api, self.folder, self.store = api, folder, store
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self.bucket = store.new_bucket()
        self.kubeconfig = folder / "kubeconfig"
        self.environment = store.environment | {"KUBECONFIG": str(self.kubeconfig), "OMP_NUM_THREADS": "1"}
        for name in ("CACHE", "CONFIG", "DATA"):
            self.environment[f"HELM_{name}_HOME"] = str(folder / "helm")
        self.environment["PATH"] = os.pathsep.join([str(ROOT / ".tools/programs/bin"), os.environ["PATH"]])

    def install(self):
        level = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api.create("namespaces", None, {"metadata": {"name": self.namespace, "labels": level}})
        keys = {name: value for name, value in self.store.environment.items() if "KEY" in name}
        self.create("secrets", "s3", stringData=keys)
        values = f"bucket={self.bucket},endpoint={self.store.endpoint},image.registry=localhost"
        self.helm("install", "genk8s", ROOT / "charts/genk8s", "--set", f"{values},credentials.existingSecret=s3")

        self.create("serviceaccounts", "researcher")
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "genk8s-researcher"}
        subject = {"kind": "ServiceAccount", "name": "researcher", "namespace": self.namespace}
        self.create("rolebindings", "researcher", roleRef=role, subjects=[subject])
        self.kubeconfig.write_text(self.kubeconfig_of("researcher"))

    def kubeconfig_of(self, account):
        request = {"spec": {"expirationSeconds": 7200}}
        token = self.api.request(
            "POST", self.api.url("serviceaccounts", self.namespace, f"{account}/token"), json=request
        )
        cluster = {"server": self.api.server, "certificate-authority": self.api.authority}
        config = {
            "current-context": "local",
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "me", "namespace": self.namespace}}],
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "me", "user": {"token": token["status"]["token"]}}],
        }
        return yaml.safe_dump(config)

    def remove(self):
        for plural in JOB_OBJECTS:
            for item in self.api.list(plural, self.namespace):
                self.api.delete(plural, self.namespace, item["metadata"]["name"], gracePeriodSeconds=1)
        self.api.delete("namespaces", None, self.namespace)

    def create(self, plural, name, **fields):
        return self.api.create(plural, self.namespace, {"metadata": {"name": name}} | fields)

    def helm(self, *arguments):
        command = [program("helm"), *arguments, "--namespace", self.namespace, "--kubeconfig", self.api.kubeconfig]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | self.environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    def operators(self):
        """For a `with` block: the stand-ins for Kubeflow's operators."""
        command = [sys.executable, "-m", "tests.cluster.operators", self.api.kubeconfig, self.namespace]
        return running(command, self.folder / "operators.log", cwd=ROOT)

    def genk8s(self, *arguments, check=True, **variables):
        return genk8s(*arguments, check=check, env=os.environ | self.environment | variables, cwd=self.folder)

    def json(self, *arguments, **variables):
        return json.loads(self.genk8s(*arguments, "--json", **variables).stdout)

    def submit(self, name, *arguments, preset="tiny"):
        return self.genk8s("submit", "randar", "--name", name, "--preset", preset, *SMALL, *arguments)

    @contextlib.contextmanager
    def start(self, *arguments):
        """A command in the background. `output()` is what it has printed so far."""
        log = self.folder / f"{arguments[0]}-{uuid.uuid4().hex[:4]}.log"
        command = [program("genk8s"), *map(str, arguments)]
        with running(command, log, env=os.environ | self.environment, cwd=self.folder) as process:
            process.output = log.read_text
            yield process

    def pods(self, job, role="worker"):
        return self.api.list("pods", self.namespace, f"genk8s.io/job={job},genk8s.io/role={role}")

    def leftovers(self, job):
        """Every object of the namespace that has the job's name in its own."""
        found = [(plural, self.api.list(plural, self.namespace)) for plural in (*JOB_OBJECTS, "secrets", "configmaps")]
        names = [f"{plural}/{item['metadata']['name']}" for plural, items in found for item in items]
        return [name for name in names if job in name.partition("/")[2]]

    def wait(self, job, condition):
        """The first status that meets the condition. It is read in this process, which is cheaper than the command."""
        cluster, seen = Cluster(), []

        def check():
            seen.append(status := status_of(cluster, find_job(cluster, job)))
            if condition(status):
                return status
            assert not status.has_ended, f"{status}\n{self.genk8s('logs', job, '--tail', '60').stdout}"
            return None

        try:
            return wait_for(check, job, SECONDS, pause=1)
        except TimeoutError:
            raise TimeoutError(f"{seen[-1]}\n{self.genk8s('logs', job, '--tail', '60').stdout}") from None

    def why(self, job, words):
        """Wait until the status gives this reason, and return what the command then prints."""
        self.wait(job, lambda status: words in (status.reason or ""))
        return wait_for(lambda: words in (text := self.genk8s("status", job).stdout) and text, words, SECONDS)
