import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.vq import FAMILY
from genk8s_trainers.families.vq.task import VqTask
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.networks.tokenizers.llamagen import USAGE_BUFFER
from genk8s_trainers.networks.tokenizers.load import frozen_tokenizer
from genk8s_trainers.runs import Run
from tests.families.tokenizers import save_stripes
from tests.families.using import command, prepare, samples
from tests.support.training import train, weights_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `images`, and the run `vq` that was trained on them."""
    folder = tmp_path_factory.mktemp("vq")
    save_stripes(folder / "images", 48)
    settings = [f"data.path={folder}/images", "data.held_out=0.3", "model.codebook_l2_norm=false", "train.steps=40"]
    settings += ["train.micro_batch=8", "preview.every_steps=40", "checkpoint.keep_steps=1"]
    train(folder / "vq", *settings, family="vq", preset="tiny")
    return folder


def test_it_learns_to_reconstruct_held_out_images(folder):
    first, last = (command("eval", folder / "vq", "--step", step, "eval.count=0")["scores"] for step in (1, 40))
    assert last["psnr"] > first["psnr"] + 1
    assert 1 / 16 < last["codebook_usage"] <= 1
    assert Run(str(folder / "vq")).previews() == {40: ["previews/0000000040/reconstruction.png"]}


@pytest.mark.parametrize("count", [6, 100])
def test_a_perfect_tokenizer_gets_perfect_scores_at_any_count(count, folder, tmp_path, monkeypatch):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    monkeypatch.setattr("genk8s_trainers.families.vq.task._reconstruct", lambda _, pixels: pixels)
    settings = [f"data.path={tmp_path}", "data.held_out=0", f"eval.count={count}", "eval.resolution=28"]
    report = command("eval", folder / "vq", *settings)
    assert report["counts"]["drawn"] == report["counts"]["real"] == min(count, 10)
    assert (report["scores"]["precision"], report["scores"]["recall"]) == (1, 1)
    assert report["scores"]["fd_dinov2"] == pytest.approx(0, abs=1e-3)
    assert report["settings"]["eval"]["count"] == count


def test_a_sample_is_the_reconstruction_of_the_input(folder, tmp_path):
    pixels = torch.from_numpy(save_stripes(tmp_path, 3))
    (tmp_path / "a broken one.png").write_bytes(b"?")
    tokenizer = frozen_tokenizer(read_weights(str(folder / "vq")))
    drawn = samples(folder / "vq", f"sample.input={tmp_path}", indices=range(1, 9))
    assert list(drawn) == ["000001.png", "000002.png", "grid.png"]
    np.testing.assert_allclose(drawn["000002.png"], tokenizer.decode(tokenizer.encode(pixels))[2], atol=1)
    with pytest.raises(UserError, match="not an image"):
        samples(folder / "vq", f"sample.input={tmp_path}/a broken one.png")


def test_the_run_and_its_export_are_one_tokenizer_for_randar(folder, tmp_path):
    file = tmp_path / "vq.safetensors"
    command("export", folder / "vq", "--out", file)
    assert safetensors.torch.load_file(file)[USAGE_BUFFER].shape == (65536,)
    from_run, from_file, earlier = (
        prepare(folder / "images", tmp_path / str(number), *given).fingerprint
        for number, given in enumerate(
            [
                [f"tokenizer.path={folder}/vq"],
                [f"tokenizer.path={file}"],
                [f"tokenizer.path={folder}/vq", "tokenizer.step=1"],
            ]
        )
    )
    assert from_run == from_file != earlier
    command("import", "vq", "--weights", file, "--out", tmp_path / "imported")
    assert (
        prepare(folder / "images", tmp_path / "sized", f"tokenizer.path={file}", "data.image_size=null").fingerprint
        == from_run
    )
    assert weights_of(tmp_path / "imported") == weights_of(folder / "vq")


def test_the_tokenizer_is_imported_from_randars_yaml(tmp_path):
    tokenizer = "{target: VQModel, params: {codebook_size: 64, commit_loss_beta: 0.5, codebook_show_usage: True}}"
    (tmp_path / "a.yaml").write_text(f"ar_model: {{target: Transformer}}\nmax_iters: 5\ntokenizer: {tokenizer}")
    report = command("import", "vq", "--config", tmp_path / "a.yaml", "--out", tmp_path / "run")
    model = Run(str(tmp_path / "run")).base_config()["model"]
    assert (model["codebook_size"], model["commit_loss_beta"]) == (64, 0.5)
    assert "max_iters" in report["ignored"]


def test_the_demo_trains_on_its_own_photographs(tmp_path):
    train(tmp_path, "train.steps=1", "train.global_batch=1", "preview.count=1", family="vq")
    assert samples(tmp_path, indices=range(1))["000000.png"].std() > 0


def test_images_that_were_prepared_too_small_are_refused(tmp_path):
    save_stripes(tmp_path / "in")
    command("prepare", "vq", tmp_path / "in", "--out", tmp_path / "data", "--preset", "tiny", "data.image_size=4")

    def load(size):
        config = FAMILY.resolve("tiny", None, [f"data.path={tmp_path / 'data'}", f"data.image_size={size}"])
        return VqTask(config, {}).load_real_pictures().batch(np.arange(1), None)["pixels"].shape[1]

    assert (load(2), load(4)) == (2, 4)
    with pytest.raises(UserError, match="shrunk to 4 pixels, but these settings need 8"):
        load(8)
