"""The examples end with the same weights on one process as on three that lose a node."""

import pytest

from tests.support.programs import ROOT, genk8s, wait_for
from tests.support.training import weights_of

SMALL = ("train.exact=true", "train.global_batch=6", "train.micro_batch=2", "log.every_steps=1", "metrics.port=null")


@pytest.mark.chaos
@pytest.mark.parametrize(("name", "steps"), [("gan", 200), ("ddpm", 40), ("lora", 16)])
def test_a_kill_and_a_resize_change_nothing(name, steps, new_job, tmp_path):
    family, recipe = f"{ROOT}/examples/{name}.py:{name.capitalize()}", (*SMALL, f"train.steps={steps}")
    # With MIN at 2 the job may begin before its third node, which then joins.
    job = new_job(tmp_path / "disturbed", nodes="2:3", recipe=recipe, family=family)
    nodes = job.add_nodes(3)
    wait_for(lambda: any(a.size == 3 and len(a.steps) > 1 for a in job.logged().values()), "three ranks", pause=0.01)
    nodes.pop().kill()
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert [attempt.size for attempt in job.logged().values()][-2:] == [3, 2]
    genk8s("run", family, "--out", tmp_path / "alone", *recipe)
    assert weights_of(tmp_path / "disturbed") == weights_of(tmp_path / "alone")
