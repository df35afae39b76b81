import resource
import shutil

import pytest

from genk8s_trainers.config import Config
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.launcher import limits

MIB, IPC_LOCK = 2**20, "0000000000004000"


@pytest.mark.parametrize(("free", "procs", "is_named"), [(64, 1, True), (1024, 8, True), (1024, 4, False)])
def test_a_small_dev_shm_is_named(monkeypatch, caplog, free, procs, is_named):
    usage = shutil.disk_usage("/")._replace(free=free * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    limits.check_limits(Config(), procs, may_use_rdma=False)
    assert (f"/dev/shm has {free} MiB free" in caplog.text) == is_named


@pytest.fixture
def rdma_node(tmp_path, monkeypatch):
    """A folder stands in for the devices. Returns a function that checks a pod, and gives the limits that it set."""
    (tmp_path / "uverbs0").touch()
    monkeypatch.setattr(limits, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(limits, "_STATUS", tmp_path / "status")
    monkeypatch.setenv("GENK8S_NODE", "gpu-7")

    def check(hard=8 * MIB, effective="0", bounding="0"):
        (tmp_path / "status").write_text(f"CapEff:\t{effective}\nCapBnd:\t{bounding}\n")
        changes = []
        with monkeypatch.context() as patch:
            patch.setattr(resource, "getrlimit", lambda _: (2**16, hard))
            patch.setattr(resource, "setrlimit", lambda _, limit: changes.append(limit))
            limits.check_limits(Config(), 1, may_use_rdma=True)
        return changes

    return check


def test_a_node_that_cannot_lock_memory_for_its_rdma_devices_is_refused_with_the_fix(rdma_node):
    with pytest.raises(Genk8sError, match=r"gpu-7 .* only 8 MiB.* --ipc-lock.*LimitMEMLOCK=infinity") as caught:
        rdma_node()
    # Other nodes may be set up otherwise, so it does not end the job.
    assert not isinstance(caught.value, UserError)
    with pytest.raises(Genk8sError, match="Rebuild"):
        rdma_node(bounding=IPC_LOCK)


def test_the_capability_a_high_limit_or_doing_without_rdma_is_enough(rdma_node, tmp_path, monkeypatch):
    assert rdma_node(effective=IPC_LOCK, bounding=IPC_LOCK)
    assert rdma_node(hard=resource.RLIM_INFINITY) == [(resource.RLIM_INFINITY,) * 2]
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert rdma_node() == []
    monkeypatch.delenv("NCCL_IB_DISABLE")
    (tmp_path / "uverbs0").unlink()
    assert rdma_node() == []
