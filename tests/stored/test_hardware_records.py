"""The records of a job that put two of its four nodes aside, and kept a third that it suspected."""

from pathlib import Path

from genk8s.operate.job_snapshot import JobSnapshot
from genk8s.operate.progress import JobProgress
from genk8s.operate.status import assess
from genk8s.terminal.job_status import describe_status
from genk8s_trainers.hardware.records import HardwareRecords
from genk8s_trainers.store import open_store
from tests.cli.operate.manifests import job, pod


def test_they_open_and_status_says_why_each_node_was_put_aside():
    records = HardwareRecords(open_store(str(Path(__file__).with_name("hardware-v1"))), "job")
    assert sorted(finding.defect for finding in records.evictions()) == ["corrupt", "slow"]
    assert [(node["name"], node["passed"]) for node in records.describe()] == [(name, True) for name in "abcd"]
    network = {"transport": "NCCL over TCP", "bytes_per_second": 1.25e9, "ranks": 32}
    progress = JobProgress(is_training=True, nodes=records.describe(), network=network)
    status = assess(JobSnapshot(job(), [pod(0), pod(1)], []), progress)
    shown = describe_status(status)
    assert "network:     NCCL over TCP, at 1.25 GB/s among 32 ranks" in shown
    assert len(status.bad_nodes) == 3
    assert "suspect:     Node d took" in shown
    for finding in records.evictions():
        assert (
            f"put aside:   {finding.reason} Its pods stay idle. To replace them, `kubectl cordon {finding.node}`"
            in shown
        )
