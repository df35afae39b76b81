import io
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.families.ebm.datasets import ImageData
from genk8s_trainers.families.ebm.metadata import DataMetadata
from genk8s_trainers.families.ebm.plane import DENSITIES, hit_rate, true_points
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from tests.families.ebm.cases import product_hits
from tests.families.using import command, samples
from tests.support.training import train

GREY = np.random.default_rng(0).integers(256, size=(6, 8, 8), dtype=np.uint8)
IMAGES, CLASSES = GREY[..., None].repeat(3, 3), np.array([0, 0, 1, 1, 2, 2])


def opened(path, *overrides):
    return ImageData(FAMILY.resolve("tiny", None, [f"data.path={path}", "data.held_out=0", *overrides]))


def check_content(data):
    batch = data.train.batch(np.arange(len(data.train)), None)
    np.testing.assert_array_equal(batch["pixels"], IMAGES)
    assert batch["label"].tolist() == CLASSES[:, None].tolist()


def save_folders(folder, names):
    for number, (pixels, label) in enumerate(zip(IMAGES, CLASSES, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / names[label] / f"{number}.png")


@pytest.mark.parametrize(
    ("save", "images", "labels"),
    [
        (np.savez, IMAGES, CLASSES),
        (np.savez_compressed, np.asfortranarray(IMAGES), CLASSES[:, None].astype(">i2")),
        (np.savez, GREY, CLASSES.astype(float)),
        (np.savez, np.concatenate([IMAGES, np.full((6, 8, 8, 1), 255, np.uint8)], 3), CLASSES.astype(np.uint8)),
    ],
)
def test_an_npz_gives_the_same_data_however_it_was_saved(save, images, labels, tmp_path):
    with (tmp_path / "Larger.NPZ").open("wb") as file:
        save(file, images, labels)
    Image.new("RGB", (8, 8)).save(tmp_path / "preview.png")
    for path in (tmp_path, tmp_path / "Larger.NPZ"):
        check_content(data := opened(path, "data.class_names=cube,sphere,cylinder"))
        assert data.metadata() == DataMetadata("class", [3], ["cube", "sphere", "cylinder"])


def test_folders_name_their_classes_and_a_model_keeps_them(tmp_path):
    save_folders(tmp_path / "a", ["7", "cat", "dog"])
    np.savez(tmp_path / "a/stats.npz", mean=[0])
    check_content(data := opened(tmp_path / "a"))
    metadata = data.metadata()
    assert (metadata.parse("7"), metadata.parse("2"), metadata.parse("3"), metadata.parse("nan")) == (
        [0],
        [2],
        None,
        None,
    )
    assert opened(tmp_path / "a/cat").metadata().encoder == "none"
    assert opened(tmp_path / "a", "data.image_size=12").train.batch(np.arange(1), None)["pixels"].shape == (
        1,
        12,
        12,
        3,
    )
    save_folders(tmp_path / "b", ["7", "cat", "cow"])
    with pytest.raises(UserError, match="is 'cow', but the model's is 'dog'"):
        opened(tmp_path / "b").check(metadata)


@pytest.mark.parametrize(
    ("arrays", "setting", "words"),
    [
        ((IMAGES / 255, CLASSES), "", "float64.*as uint8"),
        ((IMAGES.transpose(0, 3, 1, 2), CLASSES), "", "height, width, 3"),
        ((IMAGES, CLASSES[1:]), "", "6 images but 5 labels"),
        ((IMAGES, CLASSES.astype(object)), "", "object, not numbers"),
        ((IMAGES, CLASSES * np.nan), "", "not a finite number"),
        ((IMAGES, CLASSES - 1), "", "negative"),
        ((IMAGES, CLASSES * 10**9), "", "huge"),
        ((IMAGES, np.ones((6, 3), int)), "", "Set it to attributes"),
        ((IMAGES, CLASSES), "model.num_classes=2", r"do not fit model.num_classes=\[2\]"),
        ((), "", "no arr_0"),
    ],
)
def test_a_wrong_npz_is_refused(arrays, setting, words, tmp_path):
    np.savez(tmp_path / "data.npz", *arrays, other=[1])
    with pytest.raises(UserError, match=words):
        opened(tmp_path, *setting.split()).metadata()


def test_labels_under_another_name_are_not_lost_in_silence(tmp_path, caplog):
    np.savez(tmp_path / "data.npz", IMAGES, labels=CLASSES)
    assert opened(tmp_path).metadata().encoder == "none"
    assert "data.npz has no arr_1" in caplog.text


def test_a_cut_file_and_a_header_that_claims_too_much_are_refused(tmp_path):
    np.savez(file := tmp_path / "cut.npz", IMAGES, CLASSES)
    file.write_bytes(file.read_bytes()[:-40])
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 64, 64, 3)}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("arr_0.npy", content.getvalue())
    for name in ("cut.npz", "huge.npz"):
        with pytest.raises(UserError, match=r"not a whole \.npz"):
            opened(tmp_path / name)


@pytest.mark.parametrize(
    ("encoder", "labels", "sizes"),
    [
        ("position", np.linspace(-1, 1, 12).reshape(6, 2), [2]),
        ("attributes", np.arange(18).reshape(6, 3) % [2, 5, 4], [2, 5, 4]),
        ("relation", np.tile([1, 0, 2, 0, 0, 0, 3, 1, 0, 0, 5], (6, 1)), [2, 4, 3, 1, 1, 6]),
    ],
)
def test_each_encoder_trains_composes_and_is_recognised_in_weights(encoder, labels, sizes, tmp_path):
    np.savez(tmp_path / "data_clevr.npz", IMAGES, labels)
    shape = "model.num_channels=6", "model.num_head_channels=6"
    settings = f"data.path={tmp_path}", f"model.label_encoder={encoder}", "train.steps=1", "preview.every_steps=1"
    train(run := tmp_path / "run", *settings, *shape, "train.micro_batch=8", family="ebm", preset="tiny")
    assert Run(str(run)).previews()
    first, second = (" ".join(map(str, row)) for row in labels[:2])
    assert "000000.png" in samples(run, f"sample.labels={first},{second}", "sample.sampler=ula", indices=range(1))
    with pytest.raises(UserError, match="with spaces between"):
        samples(run, f"sample.labels={first} 0")

    torch.save(load_trained(Run(str(run))).model.network.state_dict(), file := tmp_path / "model.pt")
    told = "model.form=energy_l2", "diffusion.noise_schedule=linear", "diffusion.steps=100"
    command("import", "ebm", "--weights", file, "--preset", "tiny", "--out", tmp_path / "again", *shape, *told)
    assert load_trained(Run(str(tmp_path / "again"))).task.metadata == DataMetadata(encoder, sizes)


def test_the_true_compositions_of_the_2d_tasks():
    assert product_hits(true_points(["ring", "bar"], "product", 2000)) > 0.995
    reach = np.abs(true_points(["square", "centre"], "negation", 2000)).max(1)
    assert 0.3 <= reach.min() < 0.31 and 0.69 < reach.max() <= 0.7
    assert (true_points(["left", "bar"], "mixture", 2000)[:, 0] > -0.1).mean() == pytest.approx(3 / 8, abs=0.04)
    ring = DENSITIES["ring"].draw(4000, np.random.default_rng(0))
    assert hit_rate(ring, ["ring", "bar"], "product") == pytest.approx(1 / 4, abs=0.03)
    assert hit_rate(ring, ["left", "right"], "product") == 0
