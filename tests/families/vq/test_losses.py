"""The options of the loss: LPIPS, and the adversarial term."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch

from genk8s_trainers.config.lpips import PUBLISHED_FILES
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.vq import FAMILY
from genk8s_trainers.families.vq.config import AdversarialConfig
from genk8s_trainers.families.vq.discriminator import Discriminator
from genk8s_trainers.families.vq.task import VqTask
from genk8s_trainers.inputs import check_inputs, default_data_path
from genk8s_trainers.interop.weights import Weights, read_weights
from genk8s_trainers.networks.pixels import as_images
from genk8s_trainers.networks.tokenizers.load import digest_of, frozen_tokenizer
from genk8s_trainers.runs import Run
from tests.families.using import command, samples
from tests.support.lpips import write_lpips_files
from tests.support.training import train, weights_of

ADVERSARIAL = ["adversarial.enabled=true", "adversarial.width=4", "adversarial.layers=1", "adversarial.start=2"]
SHORT = ["train.steps=4", "train.global_batch=4", "checkpoint.keep_steps=1,2,3", "reseed.enabled=false"]


def train_tiny(out, *settings):
    train(out, *SHORT, *settings, family="vq", preset="tiny")
    return str(out)


def side(run, step, is_discriminator):
    tensors = read_weights(run, step).tensors
    return torch.cat([t.flatten() for n, t in tensors.items() if n.startswith("discriminator.") == is_discriminator])


def built(*settings):
    """A model at the step at which the adversarial term starts, and a batch."""
    task = VqTask(FAMILY.resolve("tiny", None, settings), {})
    torch.manual_seed(0)
    model = task.build_model()
    task.begin_step(model, 2)
    return model, task.load_data().batch(np.arange(2), np.random.default_rng(0))["pixels"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("adversarial"), *ADVERSARIAL)


@pytest.fixture(scope="module")
def with_lpips(tmp_path_factory):
    folder = write_lpips_files(tmp_path_factory.mktemp("lpips"), "vgg").folder
    return ["loss.lpips_weight=3", "data.image_size=16", f"lpips.folder={folder}"]


def test_the_discriminator_is_the_usual_patch_network():
    discriminator = Discriminator(AdversarialConfig())
    assert sum(parameter.numel() for parameter in discriminator.parameters()) == 2_765_632
    assert discriminator.main(torch.zeros(1, 3, 64, 64)).shape == (1, 1, 6, 6)


def test_each_phase_has_llamagens_gradient(with_lpips):
    model, pixels = built(*ADVERSARIAL, *with_lpips)
    ours = {}
    for phase, parameters in VqTask(FAMILY.resolve("tiny"), {}).phase_parameters(model).items():
        ours |= zip(parameters, torch.autograd.grad(model(pixels, phase)["loss"], list(parameters)), strict=True)

    plain, _ = built("data.image_size=16")
    critic, outputs = copy.deepcopy(model.discriminator.main), []
    plain.decoder.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    loss, images, fake = plain(pixels)["loss"], as_images(pixels), outputs[0]
    loss = loss + 3 * model.lpips(fake, images).mean() - 0.5 * critic(fake).mean()
    hinge = 0.5 * 0.5 * ((1 - critic(images)).relu().mean() + (1 + critic(fake)).relu().mean())
    for objective, network, prefix in ((loss, plain, ""), (hinge, critic, "discriminator.main.")):
        named = dict(network.named_parameters())
        for name, gradient in zip(
            named, torch.autograd.grad(objective, named.values(), retain_graph=True), strict=True
        ):
            torch.testing.assert_close(ours[model.get_parameter(prefix + name)], gradient, rtol=1e-4, atol=1e-6)


def test_neither_side_feels_the_other_before_the_start(run, tmp_path):
    plain = train_tiny(tmp_path)
    assert torch.equal(side(run, 1, True), side(run, 2, True))
    before, after = (read_weights(run, step).tensors for step in (2, 3))
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    torch.testing.assert_close(side(run, 2, False), side(plain, 2, False), rtol=0, atol=1e-6)
    assert (side(run, 3, False) - side(plain, 3, False)).abs().max() > 1e-4


@pytest.mark.parametrize("step", [1, 3])
def test_a_resume_on_either_side_of_the_start_changes_nothing(run, tmp_path, step):
    train_tiny(tmp_path, *ADVERSARIAL, f"train.stop_at={step}")
    assert weights_of(train_tiny(tmp_path, *ADVERSARIAL)) == weights_of(run)


def test_the_export_and_randar_get_only_the_tokenizer(run, tmp_path):
    command("export", run, "--out", file := tmp_path / "vq.safetensors")
    assert not [name for name in safetensors.torch.load_file(file) if "discriminator" in name]
    command("import", "vq", "--weights", file, "--out", tmp_path / "again")
    again = FAMILY.restore(Run(str(tmp_path / "again")).base_config())
    assert (again.adversarial.enabled, again.adversarial.width, again.loss.lpips_weight) == (True, 4, 0)
    assert digest_of(frozen_tokenizer(read_weights(run))) == digest_of(frozen_tokenizer(read_weights(str(file))))


def test_an_import_drops_the_discriminator_or_adds_one(run, tmp_path):
    without, again = str(tmp_path / "without"), str(tmp_path / "again")
    with pytest.raises(UserError, match=r"adversarial\.enabled"):
        train_tiny(run, "adversarial.enabled=false")
    command("import", "vq", "--weights", run, "--out", without, "adversarial.enabled=false")
    command("import", "vq", "--weights", without, "--out", again, "adversarial.enabled=true")
    assert read_weights(without).tensors.keys() < read_weights(again).tensors.keys() == read_weights(run).tensors.keys()
    assert torch.equal(side(again, 0, False), side(run, 4, False))


def test_lpips_trains_and_scores_but_is_not_saved_or_needed_for_sampling(with_lpips, tmp_path):
    run = train_tiny(tmp_path, *with_lpips, "train.steps=1", "train.global_batch=2")
    assert not [name for name in read_weights(run).tensors if "lpips" in name]
    assert command("eval", run, "eval.count=0", "eval.held_out_count=2")["scores"]["lpips_loss"] > 0
    assert samples(run, "lpips.folder=absent", indices=range(1))["000000.png"].shape == (16, 16, 3)


def test_both_terms_compile_to_one_graph_that_outlasts_the_start(with_lpips):
    model, pixels = built(*ADVERSARIAL, *with_lpips, "model.encoder_ch_mult=1", "model.decoder_ch_mult=1")
    eager, compiled = model(pixels), torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(pixels), eager)
    model.discriminator.begin_step(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(pixels)["adversarial_loss"] == 0 != eager["adversarial_loss"]


def test_missing_lpips_files_are_named_in_the_client_with_where_to_get_them(with_lpips, tmp_path):
    check_inputs(FAMILY.resolve("demo", None, with_lpips))
    config = FAMILY.resolve("demo", None, ["loss.lpips_weight=1"])
    with pytest.raises(UserError, match=r"needs lpips\.vgg\. Download https://\S+/vgg16-397923af\.pth"):
        check_inputs(config)
    default_data_path(config, str(tmp_path))
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / PUBLISHED_FILES["vgg"]).touch()
    with pytest.raises(UserError, match=rf"pip download --no-deps lpips.* into {tmp_path}/weights"):
        check_inputs(config)


@pytest.mark.parametrize(("setting", "side"), [("loss.lpips_weight=1", 16), ("adversarial.enabled=true", 24)])
def test_crops_too_small_for_a_term_are_refused(setting, side):
    with pytest.raises(UserError, match=f"data.image_size of {side} or more"):
        FAMILY.resolve("tiny", None, [setting, f"data.image_size={side - 2}"])


def test_the_smallest_crops_for_the_discriminator_work():
    discriminator, images = Discriminator(AdversarialConfig(width=2)), torch.zeros(1, 3, 24, 24)
    assert discriminator(images, images).isfinite()


@pytest.mark.parametrize("preset", ["vq16", "vq8"])
def test_the_full_size_presets_have_llamagens_recipe(preset):
    config = FAMILY.resolve(preset)
    assert (config.loss.lpips_weight, config.loss.lpips_net) == (1, "vgg")
    assert (config.adversarial.enabled, config.adversarial.weight, config.adversarial.start) == (True, 0.5, 20000)


def test_each_side_is_clipped_and_logged_by_itself(run):
    assert {"tokenizer/adversarial_loss", "discriminator/loss"} <= Run(run).history()[-1].keys()


def test_an_export_that_names_no_recipe_keeps_the_plain_one(tmp_path):
    tensors = built("reseed.enabled=false")[0].state_dict()
    (file := tmp_path / "vq.safetensors").write_bytes(Weights(tensors, {"data.image_size": 8}).as_safetensors())
    command("import", "vq", "--weights", file, "--out", tmp_path / "run")
    assert FAMILY.restore(Run(str(tmp_path / "run")).base_config()).inputs() == {"data.path": None}
