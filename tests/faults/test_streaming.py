"""Faults while the data are streamed from S3 through a cache of a tenth of their size."""

import pytest

from genk8s_trainers.runs import Run
from tests.data.preparing import prepare
from tests.support.job import causes
from tests.support.numbered import NUMBERED, Numbers
from tests.support.training import train, weights_of

RECIPE = ("train.exact=true", "train.steps=400")


@pytest.mark.chaos
def test_a_kill_and_a_resize_give_the_weights_of_a_run_from_a_folder(
    new_job, out, bucket, proxy, tmp_path, monkeypatch
):
    size = prepare("-", data := f"{bucket}/data", Numbers(16_000)).train.size
    prepare("-", tmp_path / "data", Numbers(16_000))
    train(tmp_path / "alone", *RECIPE, f"data.path={tmp_path}/data", family=NUMBERED)
    proxy.seen.clear()
    streamed = (f"data.path={data}", f"data.cache_gib={size / 10 / 2**30:.9f}")
    job = new_job(out, *streamed, nodes="1:2", recipe=RECIPE, family=NUMBERED)

    def add_node(procs):
        monkeypatch.setenv("GENK8S_CACHE", str(tmp_path / f"disk-{len(job.nodes)}"))
        return job.add_node(procs=procs)

    victim, _ = add_node(1), add_node(1)
    job.wait_until_training(2)
    victim.kill()
    job.wait_until_training(1)
    add_node(2)
    job.wait_until_training(3)
    summary = job.finish(weights=weights_of(tmp_path / "alone"))
    assert causes(summary)[-3:] == ["node_lost", "resized", "finished"]
    assert Run(out).checkpoints.newest().origin.block > 0
    assert 0 < sum("/data/shards/" in path for _, path in proxy.seen) < 400 * 96 / 20
    assert all(0 < len(list(disk.glob("shards/*.bin"))) <= 10 for disk in tmp_path.glob("disk-*"))
