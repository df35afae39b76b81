"""From files to samples and scores, and to and from the original's files."""

import csv
import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from genk8s_trainers.batch.prepare import Prepare
from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.shared_job import StoredModel
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump import FAMILY
from genk8s_trainers.families.jump.datasets import Data
from genk8s_trainers.families.jump.task import JumpTask
from genk8s_trainers.inference.import_export import exported, import_run
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.interop.upstream import Original
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run
from tests.support.painter import write_images
from tests.support.programs import TEST_FILES
from tests.support.training import train

SMALL = ("model.base_dim=32", "model.num_layers=1", "diffusion.timesteps=20", "metrics.port=null")


def trained(out, *overrides, steps=2):
    settings = (*SMALL, f"train.steps={steps}", "train.global_batch=64", "preview.count=8", "eval.count=64")
    train(out, *settings, *overrides, family="jump")
    return load_trained(Run(str(out)))


@torch.no_grad()
def samples(model, count):
    torch.manual_seed(0)
    return dict(model.task.sample(model.model, count))


def previews(out):
    return {Path(key).name for keys in Run(str(out)).previews().values() for key in keys}


def imported(out, config=None, flags=(), weights=None, overrides=(), preset=None):
    original = Original(config, flags, read_weights(str(weights)) if weights else None)
    import_run(Run(str(out)), FAMILY, original, preset, overrides)
    return FAMILY.restore(Run(str(out)).base_config())


def test_a_table_is_learnt_in_its_own_units_and_samples_without_its_data(tmp_path):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.poisson(2, 600), rng.gamma(4, 500, 600) * (rng.random(600) < 0.5), np.zeros(600)])
    np.savetxt(table := tmp_path / "t.csv", rows, "%g", ";", header="visits;=spend;never", comments="")
    model = trained(tmp_path / "run", f"data.path={table}", "optim.lr=0.01", "diffusion.timesteps=50", steps=300)
    with torch.no_grad():
        assert {"w1", "w1_held", "emd_spst_held", "emd_len"} <= model.task.score(model.model).keys()
    assert previews(tmp_path / "run") == {"histograms.png"}

    table.unlink()
    (tmp_path / "m.safetensors").write_bytes(exported(model))
    assert all(name.startswith("_model.") for name in safetensors.torch.load_file(tmp_path / "m.safetensors"))
    again = imported(tmp_path / "again", weights=tmp_path / "m.safetensors")
    assert (again.data.path, again.data.builtin) == (None, None)
    content = samples(load_trained(Run(str(tmp_path / "again"))), 2000)["samples.csv"]
    assert content == samples(model, 2000)["samples.csv"]
    assert content.startswith(b"visits,'=spend,never\r\n")
    drawn = np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1)
    assert (drawn[:, 0] % 1 == 0).all()
    np.testing.assert_allclose(drawn.mean(0), rows.mean(0), rtol=0.25, atol=0.05)
    np.testing.assert_allclose((drawn == 0).mean(0), (rows == 0).mean(0), atol=0.1)


def test_an_export_of_built_in_data_still_names_them(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(exported(trained(tmp_path / "run", "preview.every_steps=0")))
    assert imported(tmp_path / "again", weights=tmp_path / "m.safetensors").data.builtin == "digits"


def test_prepared_data_refuse_other_settings_for_reading_them(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c,d\n" + "1,20,3,4\n3,40,5,6\n" * 10)
    config = dataclasses.asdict(FAMILY.resolve("tiny", None, ["data.table.ignore=b,c"]))
    Prepare("jump", config, str(tmp_path / "t.csv"), str(tmp_path / "data"))()

    def names(*settings):
        return Data(FAMILY.resolve("tiny", None, [f"data.path={tmp_path / 'data'}", *settings])).metadata().names

    assert names() == names("data.table.ignore=c,b") == names("data.layout=table") == ["a", "d"]
    for setting in ("data.table.ignore=a", "data.table.header=false", "data.text.max_words=5", "data.layout=texts"):
        with pytest.raises(UserError, match=f"was prepared with {setting.partition('=')[0]}="):
            names(setting)


def test_a_distribution_prepared_in_a_store_has_the_builtins_values(location):
    settings = ["data.synthetic.size=300", "data.held_out=0", "data.builtin=cat"]
    Prepare("jump", dataclasses.asdict(FAMILY.resolve("tiny", None, settings)), "builtin:cat", location)()
    stored, direct = (
        Data(FAMILY.resolve("tiny", None, [*settings, *path])).rows.train for path in ([f"data.path={location}"], [])
    )
    assert stored.shape == (300, 11)
    assert np.array_equal(stored.toarray(), direct.toarray())


def test_a_sampling_job_joins_its_parts_into_one_table(tmp_path):
    (tmp_path / "t.csv").write_text('"two\nlines",b\n' + "1,20\n3,40\n" * 10)
    trained(tmp_path / "run", f"data.path={tmp_path / 't.csv'}", "preview.every_steps=0")
    model = StoredModel(str(tmp_path / "run"), None, ["sample.batch=4"], None)
    Sample(model, str(tmp_path / "meeting"), 10, str(tmp_path / "out"))()
    header, *rows = csv.reader(io.StringIO((tmp_path / "out/samples.csv").read_text()))
    assert header == ["two\nlines", "b"]
    assert np.array(rows, int).shape == (10, 2)


def test_documents_list_their_strongest_words_first(tmp_path):
    (tmp_path / "texts").mkdir()
    for number in range(20):
        (tmp_path / f"texts/{number}.txt").write_text(["apples pears pears", "plums figs", "figs pears"][number % 3])
    model = trained(tmp_path / "run", f"data.path={tmp_path / 'texts'}", "data.tf_idf=true")
    files = samples(model, 3)
    assert files["samples.csv"].startswith(b"document,word,value\r\n0,")
    for number, line in enumerate(files["top-words.txt"].decode().splitlines()):
        words, weights = zip(*(entry.split() for entry in line.removeprefix(f"{number}: ").split(", ")), strict=True)
        assert set(words) <= {"apples", "pears", "plums", "figs"}
        assert sorted(weights, key=lambda weight: -float(weight.strip("()"))) == list(weights)
    assert previews(tmp_path / "run") == {"histograms.png", "top-words.txt"}


def test_images_train_a_unet_and_come_back_as_images(tmp_path):
    settings = ["data.image_size=4", "model.ch_multipliers=1", "train.global_batch=4", "diffusion.timesteps=4"]
    images = write_images(tmp_path / "images", 6)
    model = trained(tmp_path / "run", f"data.path={images}", *settings, "sample.progress_every=2")
    sizes = {name: Image.open(io.BytesIO(content)).size for name, content in samples(model, 1).items()}
    assert sizes.pop("grid.png")
    assert sizes == {"000000.png": (4, 4), "progress/000000.png": (12, 4)}
    assert previews(tmp_path / "run") == {"samples.png"}
    real = model.task.load_real_pictures().batch(np.arange(1), None)["pixels"]
    assert real.float().mean((0, 1, 2)).tolist() == pytest.approx((30, 60, 220), abs=10)


@pytest.mark.parametrize(
    ("content", "override", "words"),
    [
        ("a\n0\n0\n", "train.seed=0", "Every training value is 0"),
        ("a\n3\n300\n", "diffusion.type=bit_jump", "do not fit diffusion.num_bits=8"),
        ("a\n1e-9\n2e-9\n", "train.seed=0", r"The data's mean is 1.5e-09\. No beta_end"),
    ],
)
def test_data_that_do_not_fit_the_process_are_refused_before_a_step(tmp_path, content, override, words):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(UserError, match=words):
        JumpTask.derive(FAMILY.resolve("gamma", None, [f"data.path={tmp_path}/t.csv", "data.held_out=0", override]))


@pytest.mark.parametrize(("name", "preset"), [("gamma_jump", "gamma"), ("cifar10_ordinal_jump", "main")])
def test_the_originals_configs_give_our_presets(tmp_path, name, preset):
    path = TEST_FILES / f"reference/original-configs/{name}.json"
    if not path.exists():
        pytest.skip(f"needs the original's {name}.json in the folder that GENK8S_TEST_FILES names")
    ours, theirs = FAMILY.resolve(preset), imported(tmp_path / "run", flags=["--config-path", str(path), "--lr", "9"])
    ours.diffusion.loss_type = ours.diffusion.loss
    for section in ("diffusion", "model", "train", "optim", "schedule", "ema", "preview"):
        assert getattr(theirs, section) == getattr(ours, section)
    assert (theirs.data.builtin, theirs.data.name) == (ours.data.builtin, ours.data.name)


def test_a_checkpoint_of_the_original_gets_its_average_and_its_old_schedule(tmp_path):
    diffusion = {"type": "ddpm", "beta_start": 0.001, "beta_end": "auto", "logsnr_end": -12, "pred_type": "eps"}
    config = {"dataset": "gamma", "dataset_configs": {"size": 50}, "diffusion": diffusion, "model": {"base_dim": 8}}
    (path := tmp_path / "c.json").write_text(json.dumps(config))
    flags = ["--num-layers", "1", "--clip-range", "-0.5,none"]
    tiny = FAMILY.resolve("tiny")
    weights = {f"module.{k}": v for k, v in JumpTask(tiny, JumpTask.derive(tiny)).build_model().state_dict().items()}
    shadow = {name: tensor + 1 for name, tensor in weights.items()}
    torch.save({"model": weights, "epoch": 3, "ema": {"decay": 0.9, "shadow": shadow}}, tmp_path / "c.pt")

    found = imported(tmp_path / "run", path, flags, tmp_path / "c.pt")
    assert (found.diffusion.type, found.diffusion.clip_min, found.diffusion.clip_max) == ("gaussian", -0.5, None)
    model = load_trained(Run(str(tmp_path / "run")))
    assert model.task.schedule.last_logsnr == pytest.approx(-24, abs=0.1)
    assert torch.equal(model.model._model.in_fc.weight, shadow["module._model.in_fc.weight"])

    with pytest.raises(UserError, match="--config or --preset"):
        imported(tmp_path / "bare", weights=tmp_path / "c.pt")
    with pytest.raises(UserError, match="mean of its data"):
        imported(tmp_path / "words", weights=tmp_path / "c.pt", preset="nips_bow")
    with pytest.raises(UserError, match="--timesteps"):
        imported(tmp_path / "typo", path, ["--timestep", "5"])


def test_the_preset_for_images_refuses_a_table_whose_samples_it_would_cut_off(tmp_path):
    (table := tmp_path / "counts.csv").write_text("a,b\n" + "".join(f"{n % 7},{n % 30}\n" for n in range(100)))
    with pytest.raises(UserError, match=r"off at 1\. Add --preset demo"):
        train(tmp_path / "run", f"data.path={table}", "train.steps=1", family="jump", preset="main")


def test_samples_stay_within_each_columns_range(tmp_path):
    rng = np.random.default_rng(0)
    real = np.stack([rng.integers(1, 6, 200), rng.uniform(20, 30, 200).round(2), np.full(200, 7)], 1)
    np.savetxt(tmp_path / "a.csv", real, "%g", ",", header="stars,warmth,days", comments="")

    def drawn(*settings):
        content = samples(load_trained(Run(str(tmp_path / "run")), None, settings), 500)["samples.csv"]
        return np.loadtxt(io.BytesIO(content), delimiter=",", skiprows=1)

    trained(tmp_path / "run", f"data.path={tmp_path / 'a.csv'}", "data.held_out=0")
    assert np.array_equal([drawn().min(0), drawn().max(0)], [real.min(0), real.max(0)])
    assert (drawn("sample.in_range=false").max(0) > real.max(0)).all()
