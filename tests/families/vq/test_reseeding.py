"""Re-seeding. The preset `tiny` does it from its third step, so `genk8s check` holds it to exact mode and sharding."""

import torch

from genk8s_trainers.families.vq.reseeding import Reseeder
from genk8s_trainers.interop.weights import read_weights
from tests.families.using import command
from tests.support.training import train, weights_of


def after_use(codes, size=100):
    torch.manual_seed(0)
    codebook, latents = torch.zeros(size, 2), torch.rand(len(codes), 2) + 1
    (reseeder := Reseeder(codebook, patience=2)).observe(latents, torch.tensor(codes))
    return reseeder, codebook, latents


def test_only_codes_past_their_patience_move_and_a_step_moves_at_most_64():
    reseeder, codebook, _ = after_use([3, 7] * 100)
    reseeder.reseed(codebook)
    assert not codebook.any()
    reseeder, codebook, latents = after_use([3, 7] * 101)
    for moved in (64, 98, 98):
        reseeder.reseed(codebook)
        assert codebook.any(1).sum() == moved
    assert not codebook[[3, 7]].any()
    assert (codebook[codebook.any(1), None] == latents).all(2).any(1).all()


def test_a_step_that_broke_off_moves_the_same_codes_again():
    reseeder, codebook, _ = after_use([3] * 300)
    before = reseeder.idle.clone()
    reseeder.reseed(codebook)
    first = codebook.clone()
    reseeder.idle.copy_(before)
    reseeder.reseed(codebook)
    assert torch.equal(codebook, first)


def test_an_overflow_never_reaches_the_codebook():
    reseeder, codebook, latents = after_use([3] * 300)
    reseeder.observe(latents * torch.inf, torch.zeros(300, dtype=torch.int64))
    reseeder.reseed(codebook)
    assert codebook.any() and codebook.isfinite().all()


def test_it_raises_the_usage_resumes_exactly_and_fine_tunes_a_run_without_it(tmp_path):
    def usage(name, *settings):
        train(tmp_path / name, "train.steps=8", "train.micro_batch=8", *settings, family="vq", preset="tiny")
        return command("eval", tmp_path / name, "eval.count=0")["scores"]["codebook_usage"]

    assert usage("on", "model.codebook_size=32") > 0.9 > usage("off", "model.codebook_size=32", "reseed.enabled=false")
    usage("resumed", "model.codebook_size=32", "train.stop_at=5")
    usage("resumed", "model.codebook_size=32")
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "on")
    usage("tuned", "model.codebook_size=32", f"init.path={tmp_path / 'off'}", "optim.lr=0", "train.steps=1")
    tuned, off = (read_weights(str(tmp_path / name)).tensors for name in ("tuned", "off"))
    torch.testing.assert_close({name: tuned[name] for name in off}, off, rtol=0, atol=0)
