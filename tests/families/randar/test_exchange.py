import dataclasses
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from genk8s_trainers.config.settings import flatten
from genk8s_trainers.engine.worker import train_alone
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.family.run_spec import resolve_run_spec
from genk8s_trainers.runs import Run
from tests.families.randar.models import random_model
from tests.families.tokenizers import save_stripes, save_tokenizer
from tests.families.using import command, samples
from tests.support.programs import TEST_FILES
from tests.support.training import train, weights_of
from tests.support.vectors import Vector, shapes_of

ORIGINALS = TEST_FILES / "reference/original-configs"
YAML = """\
ar_model:
  target: RandAR.model.randar_gpt.RandARTransformer
  params: {dim: 32, n_layer: 2, n_head: 2, multiple_of: 16, vocab_size: 40, block_size: 16, num_classes: 5}
accelerator: {mixed_precision: "no", gradient_accumulation_steps: 2}
optimizer: {lr: 1e-2, max_grad_norm: 0}
lr_scheduler: {type: linear, warm_up_iters: 0}
global_batch_size: 4
max_iters: 3
ema: True
"""
BOTH = ["--config", "a.yaml", "--weights", "a.safetensors"]


@pytest.fixture(autouse=True)
def tensors(tmp_path, monkeypatch):
    """The original's own, in a.safetensors with its config in a.yaml."""
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text(YAML)
    tensors = Vector("randar", "train_steps").weights()
    safetensors.torch.save_file(tensors, "a.safetensors")
    return tensors


def imported(*arguments):
    return command("import", "randar", "--out", "run", *arguments)


def test_the_originals_yaml_is_our_main_preset():
    if not ORIGINALS.is_dir():
        pytest.skip("The original's config is not in GENK8S_TEST_FILES.")
    imported("--preset", "randar_xl_0.7b_llamagen", "--config", ORIGINALS / "randar_l_0.3b_llamagen.yaml")
    ours, theirs = flatten(dataclasses.asdict(FAMILY.resolve("main"))), flatten(Run("run").base_config())
    assert [key for key in ours if ours[key] != theirs[key]] == ["train.micro_batch", "sample.cfg_scales"]


def test_an_import_samples_trains_on_and_exports_the_originals_tensors(tensors):
    save_tokenizer("vq.pt", codes=40)
    save_stripes(Path("images"))
    flags = ["--vq-ckpt", "vq.pt", "--data_path=images", "--image-size", "8", "--max-iters", "9", "--no-compile"]
    report = imported(*BOTH, "data.workers=0", "--", *flags)
    assert {"--max-iters", "--no-compile", "ema", "accelerator.gradient_accumulation_steps"} <= report["ignored"].keys()
    assert samples("run")["000000.png"].shape == (8, 8, 3)

    request = resolve_run_spec("randar", None, None, [], "run")
    assert (request.config.optim.lr, request.config.schedule.name) == (0.01, "linear")
    train_alone(request.family, request.config, "run")
    assert command("export", "run", "--out", "last.safetensors")["step"] == 3
    command("export", "run", "--step", 0, "--out", "first.safetensors")
    first, last = (safetensors.torch.load_file(f"{name}.safetensors") for name in ("first", "last"))
    torch.testing.assert_close(first, tensors, atol=0, rtol=0)
    assert shapes_of(last) == shapes_of(tensors)
    assert not torch.equal(last["output.weight"], first["output.weight"])


def test_weights_alone_tell_the_size():
    model = random_model(dim=128, n_head=2, multiple_of=256, vocab_size=1024)
    safetensors.torch.save_file(model.bfloat16().state_dict(), "b.safetensors")
    assert "heads 64 wide" in imported("--weights", "b.safetensors")["notes"][0]
    config = flatten(Run("run").base_config())
    keys = ["model.dim", "model.n_layer", "model.n_head", "model.num_classes", "tokenizer.name"]
    assert [config[key] for key in keys] == [128, 2, 2, 3, "maskgit"]


def test_an_export_comes_back_without_a_config(location):
    train("source", "train.steps=2", family="randar", preset="tiny")
    command("export", "source", "--out", file := f"{location}/weights.safetensors")
    with pytest.raises(UserError, match="--force"):
        command("export", "source", "--out", file)
    imported("--weights", file, "tokenizer.path=source", "sample.steps=6", "sample.cfg_scales=1,2")
    assert weights_of("run") == weights_of("source")
    np.testing.assert_array_equal(samples("run")["000003.png"], samples("source")["000003.png"])
    with pytest.raises(UserError, match="already a run"):
        imported("--weights", file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to import"),
        (["--", "--data-pth", "x"], "Did you mean '--data-path'"),
        (["--", "--dataset", "imagenet"], "only latent"),
        (["--", "--config", "absent.yaml"], "Cannot read the config file"),
        ([*BOTH, "model.n_layer=3"], "7 missing: layers.2.attention.wqkv.weight"),
        ([*BOTH, "model.n_layer=1"], "7 extra: layers.1"),
        ([*BOTH, "model.num_classes=9"], r"embedding_table.weight \(\(6, 32\), not \(10, 32\)\)"),
        ([*BOTH, "--", "--vq-ckpt", "absent.pt"], "nothing at absent.pt"),
    ],
)
def test_a_mistake_creates_nothing(arguments, message):
    with pytest.raises(UserError, match=message):
        imported(*arguments)
    assert not Path("run").exists()


def test_unknown_keys_endless_aliases_and_diverged_weights_are_refused(tensors):
    safetensors.torch.save_file(tensors | {"norm.weight": torch.full((32,), torch.nan)}, "a.safetensors")
    aliases = "".join(f"k{n + 1}: &k{n + 1} {{a: *k{n}, b: *k{n}}}\n" for n in range(40))
    for text, message in {
        YAML: r"norm\.weight of a\.safetensors is not finite",
        YAML + "max_iter: 5": "Did you mean 'max_iters'",
        "k0: &k0 {a: 1}\n" + aliases: "over 10,000 keys",
    }.items():
        Path("a.yaml").write_text(text)
        with pytest.raises(UserError, match=message):
            imported(*BOTH)
