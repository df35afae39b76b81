import shutil

import numpy as np
import pytest
import torch

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar import FAMILY, metadata
from genk8s_trainers.families.randar.datasets import StoredCodes
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inputs import check_inputs, default_data_path
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run
from genk8s_trainers.store import open_store
from tests.families.tokenizers import save_stripes, save_tokenizer
from tests.families.using import prepare, samples
from tests.support.training import train

SMALL = ["model.dim=16", "model.n_head=2", "model.n_layer=1", "train.global_batch=4", "train.precision=fp32"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_on(data, *overrides, out="run", preset="tiny"):
    return train(out, f"data.path={data}", "train.steps=2", *overrides, family="randar", preset=preset)


def save_codes(folder, vocab_size=32, cells=16, dtype=np.int64):
    codes = np.random.default_rng(0).integers(vocab_size, size=(6, 2, cells))
    for index, (label, views) in enumerate(zip([0, 0, 10, 10, 2, 2], codes, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        np.save(folder / str(label) / f"{index}.npy", views.astype(dtype))
    return codes


def everything(records):
    return {name: values.numpy() for name, values in records.batch(np.arange(len(records))).items()}


@pytest.mark.parametrize("kind", ["llamagen", "maskgit"])
def test_the_views_are_the_codes_of_the_image_and_of_its_mirror_image(kind, tmp_path):
    pixels, tokenizer = torch.from_numpy(save_stripes(tmp_path / "in")), save_tokenizer("vq.pt", kind)
    data = prepare("in", "codes", "tokenizer.path=vq.pt")
    expected = tokenizer.encode(torch.stack([pixels, pixels.flip(2)], 1).flatten(0, 1)).reshape(24, 2, 16)
    np.testing.assert_array_equal(everything(data.train)["codes"], expected)
    assert data.info["coding"]["classes"] == ["blocks", "checks", "columns", "rows"]


def test_each_visit_takes_one_of_the_ten_crops(tmp_path):
    save_stripes(tmp_path / "in")
    data = prepare("in", "codes", "data.crop=ten-crop", "data.crop_range=1.5")
    views = data.train.read([9])[0]["codes"]
    visits = StoredCodes(data.train).batch(np.full(200, 9), np.random.default_rng(0))["codes"]
    assert views.shape == (10, 16)
    np.testing.assert_array_equal(visits.unique(dim=0), np.unique(views, axis=0))


def test_raw_images_train_and_their_held_out_ones_are_what_is_scored(tmp_path):
    pixels = save_stripes(tmp_path / "in")
    train_on("in", "data.held_out=0.3")
    task = load_trained(Run("run")).task
    real = everything(task.load_real_pictures())["pixels"]
    assert len(real) == len(task.load_held_out()) == 24 - len(task.load_data()) > 0
    assert all((image == pixels).all((1, 2, 3)).any() for image in real)


def test_the_originals_codes_are_the_same_from_a_folder_a_tar_or_llamagens_layout(tmp_path):
    codes = save_codes(tmp_path / "a")
    save_codes(tmp_path / "b", dtype=np.uint8)
    for stray in ("README.txt", ".DS_Store", "mean.npy", "preview.png", "0/._0.npy"):
        (tmp_path / "b" / stray).write_text("stray")
    shutil.make_archive("c", "tar", ".", "a")
    for half, arrays in {"codes": codes[:, None], "labels": [[0], [0], [10], [10], [2], [2]]}.items():
        (tmp_path / f"d/imagenet256_{half}").mkdir(parents=True)
        for index, array in enumerate(arrays):
            np.save(f"d/imagenet256_{half}/{index}.npy", array)
    for source in ("a", "b", "c.tar", "d"):
        found = everything(prepare(source, f"{source}-out", "model.vocab_size=32").train)
        np.testing.assert_array_equal(found["codes"], codes)
        assert found["label"].tolist() == [0, 0, 10, 10, 2, 2]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.full((2, 16), 32), r"2/9.npy has the code 32"),
        (np.full(16, -1), "code -1"),
        (np.ones((2, 9), int), "9 codes"),
    ],
)
def test_codes_that_do_not_fit_are_named(array, message, tmp_path):
    save_codes(tmp_path / "in")
    np.save("in/2/9.npy", array)
    with pytest.raises(UserError, match=message):
        prepare("in", "out", "model.vocab_size=32")


@pytest.mark.parametrize("array", [np.array([{}]), np.ones((2, 16)), np.ones((2, 15), int)])
def test_a_file_that_is_not_codes_is_skipped(array, tmp_path):
    save_codes(tmp_path / "in")
    np.save("in/0/-first.npy", array)
    assert len(prepare("in", "out", "model.vocab_size=32").train) == 6
    assert "-first.npy" in (tmp_path / "out/broken.json").read_text()


def test_the_main_preset_trains_on_the_originals_codes_and_samples_once_it_has_a_tokenizer(tmp_path):
    save_codes(tmp_path / "imagenet-llamagen-adm-256_codes", 16384, 256)
    train_on("imagenet-llamagen-adm-256_codes", *SMALL, preset="main")
    assert Run("run").history()[-1]["loss"] == pytest.approx(np.log(16384), abs=1e-3)
    with pytest.raises(UserError, match=r"Add tokenizer\.path"):
        samples("run")
    with pytest.raises(UserError, match=r"Add tokenizer\.path"):
        train_on("imagenet-llamagen-adm-256_codes", *SMALL, "eval.every_steps=1000", preset="main")
    save_tokenizer("small.pt")
    with pytest.raises(UserError, match="has 32 codes, but the vocabulary has 16384"):
        samples("run", "tokenizer.path=small.pt")
    save_tokenizer("vq.pt", codes=16384)
    assert samples("run", "tokenizer.path=vq.pt", "sample.steps=4", indices=range(1))["000000.png"].shape == (32, 32, 3)


def test_one_tokenizers_codes_or_weights_are_not_taken_for_the_others(tmp_path):
    save_codes(tmp_path / "imagenet-maskgit-adm-256_codes", 1024, 256)
    with pytest.raises(UserError, match="holds maskgit codes"):
        train_on("imagenet-maskgit-adm-256_codes", *SMALL, preset="main")
    save_stripes(tmp_path / "in")
    save_tokenizer("vq.pt")
    with pytest.raises(UserError, match="is a llamagen tokenizer, not maskgit"):
        prepare("in", "out", "tokenizer.name=maskgit", "tokenizer.path=vq.pt")
    assert not (tmp_path / "out").exists()


def test_a_run_carries_a_small_tokenizer_and_refuses_another(tmp_path):
    save_stripes(tmp_path / "in")
    for seed, name in enumerate(("own", "other")):
        save_tokenizer(f"{name}.pt", seed=seed)
        prepare("in", name, f"tokenizer.path={name}.pt")
    train_on("own")
    (tmp_path / "own.pt").unlink()
    assert samples("run")["000003.png"].shape == (8, 8, 3)
    with pytest.raises(UserError, match="did not make these codes"):
        samples("run", "tokenizer.path=other.pt")
    with pytest.raises(UserError, match="another tokenizer"):
        train_on("other", "data.allow_change=true", "train.steps=9")
    assert prepare("in", "again", "tokenizer.path=run").fingerprint == Run("run").checkpoints.good()[0].data_fingerprint


def test_a_large_tokenizer_stays_in_the_buckets_weights(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(metadata, "CARRIED_BYTES", 1000)
    save_codes(tmp_path / "in")
    config, weights = FAMILY.resolve("main"), open_store(f"{bucket}/weights")
    default_data_path(config, bucket)
    save_tokenizer("vq.pt")
    weights.write("vq_ds16_c2i.pt", (tmp_path / "vq.pt").read_bytes())
    settings = [f"tokenizer.folder={config.tokenizer.folder}", "tokenizer.name=llamagen", "model.vocab_size=32"]
    train_on("in", *settings, "preview.every_steps=2")
    assert len(Run("run").previews()[2]) == 3
    assert list(read_weights("run").derived) == ["about"]


def test_missing_inputs_and_sizes_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"needs data\.path"):
        check_inputs(FAMILY.resolve("main"))
    with pytest.raises(UserError, match=r"correct tokenizer\.path"):
        check_inputs(FAMILY.resolve("tiny", None, ["tokenizer.path=absent.pt"]))
    save_stripes(tmp_path / "in")
    for setting, message in {
        "model.num_classes=3": "num_classes is 3, but the codes need 4",
        "model.block_size=64": "block_size is 64, but the codes need 16",
        "data.image_size=9": "cannot be cut",
        "tokenizer.name=llamagen": "needs the llamagen tokenizer",
    }.items():
        with pytest.raises(UserError, match=message):
            prepare("in", "out", setting)


@pytest.mark.parametrize("setting", ["data.image_size=16", "data.crop=ten-crop"])
def test_prepared_codes_refuse_other_crops(setting, tmp_path):
    save_stripes(tmp_path / "in")
    prepare("in", "codes")
    with pytest.raises(UserError, match=f"was prepared with {setting.partition('=')[0]}="):
        train_on("codes", setting)


def test_data_whose_labels_mean_other_classes_are_refused(tmp_path):
    save_stripes(tmp_path / "in")
    save_tokenizer("vq.pt")
    train_on("in", "tokenizer.path=vq.pt")
    for absent in ("blocks", "rows"):
        shutil.copytree("in", f"no-{absent}", ignore=shutil.ignore_patterns(absent))
    fewer = load_trained(Run("run"), None, ["data.path=no-rows", "data.held_out=0"]).task.load_data()
    assert fewer.batch(np.arange(18), np.random.default_rng(0))["labels"].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    with pytest.raises(UserError, match=r"Class 0 is 'checks' in .*no-blocks, but 'blocks' in the run"):
        load_trained(Run("run"), None, ["data.path=no-blocks"]).task.load_held_out()
    with pytest.raises(UserError, match="Class 0 is 'checks'"):
        train_on("no-blocks", "tokenizer.path=vq.pt", "data.allow_change=true", "train.steps=4")


def test_only_imported_numbers_stand_for_any_class():
    imported, folders = (metadata.Coding(32, 16, ["0", "1", "2"], digest=digest) for digest in (None, "x"))
    later = metadata.Coding(32, 16, ["1", "2"], digest="x")
    imported.check_same_labels(later, "data")
    later.check_same_labels(imported, "data")
    with pytest.raises(UserError, match="Class 0 is '1' in data, but '0'"):
        folders.check_same_labels(later, "data")
