"""The paths that only a GPU takes."""

import pytest
import torch

from genk8s_trainers.family import family_names
from genk8s_trainers.runs import Run
from tests.support.programs import genk8s
from tests.support.stepping import stepping
from tests.support.training import TOY, train, undisturbed_weights, weights_of

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, for NCCL")


def losses(out):
    return [row["loss"] for row in Run(str(out)).history() if "loss" in row]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_mode_resumes(tmp_path, precision):
    recipe = ("train.device=cuda", "train.exact=true", f"train.precision={precision}")
    train(tmp_path, *recipe, "train.stop_at=7")
    train(tmp_path, *recipe)
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)


def test_batches_that_are_copied_on_another_stream_arrive_whole(tmp_path):
    recipe = ("train.device=cuda", "train.exact=true")
    train(tmp_path, *recipe, "data.workers=2", "log.every_steps=30")
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)


@pytest.mark.parametrize("family", family_names())
def test_a_step_never_waits(family, tmp_path):
    settings = ("train.device=cuda", "train.precision=bf16", "train.channels_last=true")
    with stepping(tmp_path, family, "tiny", *settings) as (_, step):
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", family_names())
def test_a_compiled_model_learns(family, tmp_path):
    settings = ("train.device=cuda", "train.compile=true", "metrics.port=null")
    genk8s("run", family, "--preset", "tiny", "--out", tmp_path, *settings)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]


@two_gpus
def test_nccl_gives_the_same_weights_at_any_size_in_exact_mode(tmp_path):
    recipe = ("train.device=cuda", "train.exact=true")
    genk8s("run", TOY, "--procs", 2, "--out", tmp_path, *recipe, "train.stop_at=11")
    genk8s("run", TOY, "--procs", 1, "--out", tmp_path, *recipe)
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)


@two_gpus
def test_nccl_sums_the_gradients_of_accumulated_slices(tmp_path):
    for procs in (1, 2):
        genk8s("run", TOY, "--procs", procs, "--out", tmp_path / str(procs), "train.device=cuda", "train.tf32=false")
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=1e-3)
