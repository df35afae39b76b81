"""The image in real pods, under another user's id and with the capability that RDMA needs."""

import json

import pytest

from genk8s_trainers import __version__
from tests.cluster.researcher import SECONDS, SMALL
from tests.support.programs import ROOT, wait_for

pytestmark = pytest.mark.cluster

IMAGE = f"localhost/genk8s-randar:{__version__}"
FACTS = """
import ctypes, json, os, resource

def facts():
    # The soft limit is lowered, so that the host's own cannot let the lock through.
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (2**16, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
    ctypes.CDLL("libibverbs.so.1")
    memory = ctypes.create_string_buffer(2**25)
    locks = ctypes.CDLL(None).mlock(memory, ctypes.c_size_t(len(memory))) == 0
    names = ("LD_LIBRARY_PATH", "NVIDIA_VISIBLE_DEVICES", "GENK8S_DISK")
    return "facts " + json.dumps([locks, os.getuid(), *map(os.getenv, names)])

if __name__ == "__main__":
    print(facts())
"""
TASK = """
import os, subprocess, sys, torch
from genk8s_trainers.engine.task import Task
from facts import facts

class Model(torch.nn.Linear):
    def forward(self, x):
        if "LOCAL_RANK" in os.environ and not hasattr(self, "has_told"):
            self.has_told = True
            print(facts(), flush=True)
            subprocess.run([sys.executable, sys.modules["facts"].__file__], check=True)
        return super().forward(x).square().mean()

class Locker(Task):
    def load_data(self):
        return torch.utils.data.TensorDataset(torch.ones(64, 2))

    def build_model(self):
        return Model(2, 2)
"""


def facts_in(log):
    return [json.loads(line.partition("facts ")[2]) for line in log.splitlines() if "facts [" in line]


def test_workers_of_any_user_lock_memory_past_the_limit_only_with_ipc_lock(bare_researcher):
    researcher, user = bare_researcher, 1000680000
    level = {"pod-security.kubernetes.io/enforce": "privileged"}
    researcher.api.patch("namespaces", None, researcher.namespace, {"metadata": {"labels": level}})
    researcher.helm("upgrade", "genk8s", ROOT / "charts/genk8s", "--reuse-values", "--set", "openshift=true")
    (code := researcher.folder / "code").mkdir()
    (code / "facts.py").write_text(FACTS)
    (code / "locker.py").write_text(TASK)
    # The ids are those that OpenShift would fill in.
    patch = {"securityContext": {"runAsUser": user, "runAsGroup": 0, "fsGroup": user}}
    patch["volumes"] = [{"name": "shared-memory", "emptyDir": {"sizeLimit": "64Mi"}}]
    (researcher.folder / "patch.json").write_text(json.dumps({"spec": patch}))

    container = {"name": "plain", "image": IMAGE, "command": ["python", "-c", FACTS]}
    container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    researcher.create("pods", "plain", spec={"restartPolicy": "Never", "containers": [container]})
    flags = ["--name", "locker", "--kind", "job", "--code", "code", "--image", IMAGE, "--pod-patch", "patch.json"]
    flags += ["--ipc-lock", "--env", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64", "--skip-checks", "--follow", *SMALL]
    log = researcher.genk8s("submit", "code/locker.py:Locker", *flags, "train.steps=2").stdout

    assert "Finished at step 2." in log
    assert facts_in(log) == [[True, user, "/usr/local/nvidia/lib64", "void", str(3 * 2**30)]] * 2
    assert "/dev/shm has 64 MiB free" in log
    url = researcher.api.url("pods", researcher.namespace, "plain/log")
    plain = wait_for(lambda: facts_in(researcher.api.session.get(url).text), "the plain pod", SECONDS, pause=1)
    assert plain == [[False, 1000, None, None, None]]
