"""`genk8s eval` with the real DINOv2, on a model whose right scores are known."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.scoring.encoder import Encoder, load_encoder
from genk8s_trainers.store import open_store
from tests.support.painter import PAINTER, write_images
from tests.support.programs import genk8s, invoke
from tests.support.training import TOY, train, weights_of

NAME = "facebook/dinov2-small"
FEW = ("eval.count=12", "eval.batch=5")


def scored(run, *arguments):
    return json.loads(invoke("eval", run, "--json", *arguments).stdout)


@pytest.fixture
def weights():
    return next(Path(os.environ["HF_HUB_CACHE"]).glob("*dinov2-small/snapshots/*"))


def test_features_are_those_of_the_usual_preprocessing():
    image = Image.fromarray(load_sample_image("flower.jpg")[80:336, 200:456])
    usual = np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC)) / 255
    usual = torch.tensor((usual - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float().permute(2, 0, 1)
    encoder = load_encoder(NAME, 224)
    expected = encoder.network(usual[None]).last_hidden_state[:, 0]
    features = encoder(torch.tensor(np.asarray(image))[None])
    assert features.shape == (1, 384)
    assert (features - expected).norm() < 0.05 * expected.norm()


def test_training_lowers_the_scores_and_a_sweep_finds_the_true_noise(painted):
    untrained = scored(painted, "--step", 1)["scores"]
    report = scored(painted, "eval.guidance=0,8,40")
    best = report["scores"]
    assert best["loss"] == pytest.approx((8 / 255) ** 2, rel=0.25)
    assert untrained["loss"] > 30 * best["loss"]
    assert untrained["fd_dinov2"] > 3 * best["fd_dinov2"]
    assert (best["guidance"], [row["guidance"] for row in report["sweep"]]) == (8, [0, 8, 40])
    assert min(best["precision"], best["recall"]) > 0.6 > 0.2 > report["sweep"][0]["recall"]
    assert json.loads(Path(report["out"]).read_text())["scores"] == best


def test_the_text_names_the_distance_and_the_counts(painted):
    text = invoke("eval", painted, *FEW, "eval.held_out_count=7").stdout
    assert "7 held-out samples, 12 drawn and 12 real images" in text
    assert "FD-DINOv2" in text and "FID" not in text


def test_real_images_are_encoded_once(painted, tmp_path, monkeypatch):
    monkeypatch.setenv("GENK8S_CACHE", str(tmp_path))
    counts, forward = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda self, pixels: counts.append(len(pixels)) or forward(self, pixels))

    def encoded(*arguments):
        counts.clear()
        return scored(painted, *FEW, "--family", PAINTER, *arguments)["scores"], sum(counts)

    first, count = encoded()
    assert (count, encoded()) == (24, (first, 12))
    for file in (tmp_path / "features").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])
    assert encoded() == (first, 24)
    assert encoded(f"data.path={write_images(tmp_path / 'other', 40)}")[1] == 24
    assert encoded("eval.resolution=14")[1] == 24


def test_two_ranks_score_during_training_as_one_process_does_afterwards(painted, tmp_path):
    data = f"data.path={painted.parent}/images"
    genk8s("run", PAINTER, "--procs", 2, "--out", tmp_path, data, *FEW, "train.steps=4", "eval.every_steps=2")
    rows = [row for row in Run(str(tmp_path)).history() if "eval/loss" in row]
    assert [row["step"] for row in rows] == [2, 4]
    assert scored(tmp_path)["scores"] == pytest.approx(
        {name: rows[-1][f"eval/{name}"] for name in ("loss", "fd_dinov2", "precision", "recall")}, rel=1e-5
    )


def test_evaluating_does_not_change_training(painted, tmp_path):
    settings = (f"data.path={painted.parent}/images", "data.held_out=0.2", "eval.every_steps=30", "eval.guidance=1,2")
    train(tmp_path, *settings, *FEW, family=PAINTER)
    assert weights_of(tmp_path) == weights_of(painted)
    assert "eval/fd_dinov2_at_2" in Run(str(tmp_path)).history()[-1]


def test_the_encoder_may_lie_in_the_bucket(painted, bucket, weights):
    for file in weights.iterdir():
        open_store(bucket).write(f"weights/dino/{file.name}", file.read_bytes())
    assert scored(painted, *FEW, f"eval.encoder={bucket}/weights/dino")["scores"] == scored(painted, *FEW)["scores"]


def test_a_wrong_encoder_is_refused(weights, tmp_path):
    def refuses(words, location=str(tmp_path)):
        with pytest.raises(UserError, match=words):
            load_encoder(location, 28)

    refuses("Cannot load the encoder nobody/nothing", "nobody/nothing")
    refuses("nothing at", f"{tmp_path}/missing")
    refuses("Cannot load")
    shutil.copy(weights / "config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    refuses("safetensors")
    safetensors.torch.save_file({"layernorm.bias": torch.zeros(384)}, tmp_path / "model.safetensors")
    refuses(r"lacks \d+ tensors, such as embeddings")
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    refuses("is a vit model")


def test_too_little_to_score_is_refused(painted, tmp_path):
    with pytest.raises(UserError, match=r"Raise eval\.count"):
        scored(painted, "eval.count=3")
    with pytest.raises(UserError, match="needs 4 real images"):
        scored(painted, f"data.path={write_images(tmp_path / 'three', 3)}")
    train(tmp_path / "toy", "train.steps=1", family=TOY)
    with pytest.raises(UserError, match="nothing to score"):
        scored(tmp_path / "toy", "eval.held_out_count=0")
