"""The families in examples/. They are short here; `make chaos` also kills and resizes them."""

import pytest
import torch
from diffusers import UNet2DModel
from peft import PeftModel
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, ResNetConfig

import genk8s
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from tests.support.programs import ROOT, invoke
from tests.support.training import train


def trained(name, out, *overrides):
    train(out, "log.every_steps=1", *overrides, family=f"{ROOT}/examples/{name}.py:{name.capitalize()}")
    return [row["loss"] for row in Run(str(out)).history() if "loss" in row]


def test_the_ddpm_learns_samples_and_loads_in_diffusers(tmp_path):
    losses = trained("ddpm", tmp_path / "run", "train.steps=10", "train.global_batch=8", "schedule.warmup_steps=0")
    assert losses[-1] < losses[0] / 2
    invoke("sample", tmp_path / "run", "--count", 2, "--out", tmp_path / "samples")
    assert Image.open(tmp_path / "samples/grid.png").size == (64, 32)
    invoke("export", tmp_path / "run", "--out", tmp_path / "unet")
    inputs = torch.randn(2, 1, 8, 8), 5, torch.tensor([3, 4])
    ours, theirs = genk8s.load(tmp_path / "run").model.unet, UNet2DModel.from_pretrained(tmp_path / "unet")
    assert ours(*inputs).sample.equal(theirs(*inputs).sample)


def test_the_lora_learns_samples_and_loads_in_peft(tmp_path):
    (tmp_path / "lines.txt").write_text("One line.\n\nA longer line than that.\n")
    losses = trained(
        "lora", tmp_path / "run", "train.steps=4", "train.global_batch=2", f"data.path={tmp_path}/lines.txt"
    )
    assert losses[-1] < losses[0]
    assert Run(str(tmp_path / "run")).checkpoints.good()[0].bytes < 2**22
    loaded = genk8s.load(tmp_path / "run")
    assert list(loaded.sample(1)) == ["lines.txt"]
    invoke("export", tmp_path / "run", "--out", tmp_path / "adapter")
    base, tokens = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.tensor([[1, 2, 3]])
    before, after = base(tokens).logits, PeftModel.from_pretrained(base, tmp_path / "adapter")(tokens).logits
    assert after.equal(loaded.model(tokens).logits) and not after.equal(before)


@pytest.mark.chaos
def test_the_gans_samples_come_to_resemble_the_digits(tmp_path):
    trained("gan", tmp_path / "run", "train.steps=1200", "ema.decay=0.9")
    loaded = genk8s.load(tmp_path / "run")
    real = torch.tensor(load_digits().data).float()
    # An untrained generator is 0.5 from the mean digit.
    assert (loaded.model.draw(500).mean(0) - (real.mean(0) / 8 - 1)).abs().mean() < 0.2
    assert list(loaded.sample(2)) == ["row.png"]


def test_the_resnet_is_fine_tuned_scored_and_loads_in_transformers(tmp_path):
    small = ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    AutoModelForImageClassification.from_config(small).save_pretrained(tmp_path / "base")
    trained(
        "resnet", tmp_path / "run", "train.steps=80", "optim.lr=0.01", f"base={tmp_path}/base", "eval.every_steps=80"
    )
    assert list(Run(str(tmp_path / "run")).history())[-1]["eval/accuracy"] > 0.5
    with pytest.raises(UserError, match="no `sample` method"):
        invoke("sample", tmp_path / "run", "--out", tmp_path / "samples")
    invoke("export", tmp_path / "run", "--out", tmp_path / "tuned")
    pixels, theirs = torch.randn(2, 3, 48, 48), AutoModelForImageClassification.from_pretrained(tmp_path / "tuned")
    assert genk8s.load(tmp_path / "run").model(pixels).logits.equal(theirs(pixels).logits)
