"""What a user does: training on their images, upscaling them, scoring, and bringing the original's files."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.shared_job import StoredModel
from genk8s_trainers.data import PreparedData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr import FAMILY
from genk8s_trainers.families.flowsr.convert import original_tensors
from genk8s_trainers.families.flowsr.model import Flow
from genk8s_trainers.families.flowsr.task import FlowSrTask
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inputs import check_inputs, default_data_path
from genk8s_trainers.interop.weights import Weights, read_weights
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.settings import changed_fixed_keys, latest_settings
from tests.families.using import command
from tests.support.lpips import write_lpips_files
from tests.support.programs import TEST_FILES, invoke
from tests.support.training import train

ORIGINAL = TEST_FILES / "reference/original-configs/ir_fm_DIV2K.yml"
TOLD = ("--preset", "tiny", "ir.sigma_pertubation=0.9", "ir.degradation=sr_interp")


def train_tiny(out, *overrides):
    return train(out, "metrics.port=null", *overrides, family="flowsr", preset="tiny").training


def image(path, height, width, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(40, 216, (-(-height // 4), -(-width // 4), 3), dtype=np.uint8)
    Image.fromarray(pixels := pixels.repeat(4, 0).repeat(4, 1)[:height, :width]).save(path)
    return pixels


def upscaled(run, source, out, *options):
    files = command("sample", run, "--input", source, "--out", out, *options)["files"]
    return {name: np.asarray(Image.open(out / name)) for name in files}


def scores(run, *overrides):
    return command("eval", run, "--procs", 1, *overrides)["scores"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train_tiny(folder := tmp_path_factory.mktemp("flowsr"), "preview.every_steps=40", "eval.every_steps=40")
    return folder


def test_tiny_learns_and_validates_with_the_averages_as_eval_does(run):
    first, *_, last = Run(str(run)).history()
    assert last["loss"] < 0.8 * first["loss"]
    found = scores(run)
    assert found == pytest.approx({key.removeprefix("eval/"): value for key, value in last.items() if "eval/" in key})
    assert found["nfe"] == 2
    assert found["psnr"] != scores(run, "sample.ema=false")["psnr"]
    assert Run(str(run)).previews() == {40: ["previews/0000000040/grid.png"]}


def test_scores_do_not_depend_on_the_batch(run):
    settings = ("eval.held_out_count=3", "sample.use_ode_sampler=rk45", "ir.sigma_y=0.1", "data.random_crop_val=true")
    together, alone = scores(run, *settings), scores(run, *settings, "eval.batch=1")
    assert alone | {"loss": 0} == pytest.approx(together | {"loss": 0}, rel=1e-4)


def test_bicubic_is_pillows_and_padding_is_not_scored(run, tmp_path):
    pixels = image(tmp_path / "val/a.png", 32, 36)
    write_lpips_files(tmp_path, "alex")
    lpips = ("ir.calc_LPIPS=true", f"lpips.folder={tmp_path}")
    found = scores(run, f"data.val_path={tmp_path / 'val'}", "data.val_img_size=64", *lpips)
    plain = (
        Image.fromarray(pixels).resize((18, 16), Image.Resampling.BICUBIC).resize((36, 32), Image.Resampling.BICUBIC)
    )
    psnr = 10 * np.log10(255**2 / np.square(np.asarray(plain, float) - pixels).mean())
    assert found["psnr_bicubic"] == pytest.approx(psnr, abs=0.1)
    assert 0 < found["lpips_bicubic"] < min(found["lpips"], found["lpips_n1"])


def test_files_of_any_size_keep_their_names_and_do_not_affect_each_other(run, tmp_path):
    sizes = {"a.png": (1, 1), "a.BMP": (5, 9), "sub/été.png": (41, 23), "grid.png": (4, 4), "thin.png": (1, 300)}
    sizes |= {f"many/{number}.png": (2, 3) for number in range(14)}
    for name, size in sizes.items():
        image(tmp_path / "in" / name, *size)
    (tmp_path / "in/broken.jpg").write_bytes(b"no image")
    (tmp_path / "in/notes.txt").write_text("stray")
    files = upscaled(run, tmp_path / "in", tmp_path / "out", "sample.min_size=32", "sample.refield=8")
    assert len(files) == len(sizes) + 1
    expected = {"a.png_x2.png": (2, 2), "a.BMP_x2.png": (10, 18), "sub/été_x2.png": (82, 46), "grid_x2.png": (8, 8)}
    assert {name: files[name].shape[:2] for name in expected} == expected
    alone = upscaled(run, tmp_path / "in/a.BMP", tmp_path / "alone")
    assert set(alone) == {"a_x2.png", "grid.png"}
    assert np.array_equal(alone["a_x2.png"], files["a.BMP_x2.png"])
    said = invoke("sample", run, "--input", tmp_path / "in", "--out", tmp_path / "few", "--count", 4).output
    assert all(text in said for text in ("first 4 of 20", "Skipping 'broken.jpg'", "Wrote 4 files"))


def test_grey_alpha_16_bits_and_exif_give_the_result_of_a_plain_file(run, tmp_path):
    plain = Image.fromarray(grey := image(tmp_path / "in/plain.png", 6, 9)[..., 0])
    plain.convert("RGB").save(tmp_path / "in/plain.png")
    plain.save(tmp_path / "in/grey.PNG")
    plain.convert("RGBA").save(tmp_path / "in/alpha.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "in/deep.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    plain.rotate(90, expand=True).save(tmp_path / "in/turned.png", exif=exif)
    files = upscaled(run, tmp_path / "in", tmp_path / "out")
    for name in ("grey", "alpha", "deep", "turned"):
        np.testing.assert_array_equal(files[f"{name}_x2.png"], files["plain_x2.png"])


def test_transparency_is_kept_and_hidden_colours_do_not_bleed(run, tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (13, 9), (200, 30, 30)).save(tmp_path / "in/opaque.png")
    sprite = Image.new("RGBA", (13, 9))
    sprite.paste((200, 30, 30, 128), (3, 2, 9, 8))
    sprite.save(tmp_path / "in/sprite.png")
    files = upscaled(run, tmp_path / "in", tmp_path / "out")
    np.testing.assert_array_equal(files["sprite_x2.png"][..., :3], files["opaque_x2.png"])
    assert files["sprite_x2.png"][10, [0, 12, 25], 3].tolist() == [0, 128, 0]


def test_an_input_of_12_bits_takes_the_given_range(run, tmp_path):
    grey = image(tmp_path / "plain.png", 6, 9)[..., 0]
    Image.fromarray(grey).save(tmp_path / "plain.png")
    Image.fromarray(grey.astype(np.uint16) * 16).save(tmp_path / "scan.png")
    with pytest.raises(UserError, match="value_range=0,4095"):
        upscaled(run, tmp_path, tmp_path / "refused")
    files = upscaled(run, tmp_path, tmp_path / "out", "data.value_range=0,4080")
    np.testing.assert_array_equal(files["scan_x2.png"], files["plain_x2.png"])


@pytest.mark.parametrize("out", [".", "results"])
def test_results_may_lie_among_the_images_and_are_not_upscaled_again(run, tmp_path, out):
    for name in ("a.png", "a.jpg", "sub/b.png"):
        image(tmp_path / name, 2, 2)
    for _ in range(2):
        assert set(upscaled(run, tmp_path, tmp_path / out)) == {
            *("a.png_x2.png", "a.jpg_x2.png", "sub/b_x2.png", "grid.png")
        }
    image(tmp_path / "sub/c.png", 2, 2)
    (tmp_path / out / "sub/c_x2.png").write_text("mine")
    with pytest.raises(UserError, match=r"c_x2.png exists"):
        upscaled(run, tmp_path, tmp_path / out)
    assert (tmp_path / out / "sub/c_x2.png").read_text() == "mine"


def test_a_job_upscales_every_image_as_the_client_does_though_a_whole_part_is_broken(run, tmp_path):
    def job(source, name):
        model = StoredModel(str(run), None, [f"sample.input={source}", "sample.batch=16"])
        Sample(model, str(tmp_path / f"{name}.meeting"), None, str(out := tmp_path / name))()
        return {str(file.relative_to(out)): np.asarray(Image.open(file)) for file in out.rglob("*.png")}

    for number in range(32):
        image(tmp_path / f"in/{number % 2}/{number}.png", 2, 2, seed=number)
    (tmp_path / "in/z.png").write_text("broken")
    files = job(tmp_path / "in", "job")
    assert len(files) == 33
    np.testing.assert_equal(files, upscaled(run, tmp_path / "in", tmp_path / "desk"))
    for number in range(17):
        (tmp_path / f"in/0/{number * 2}.png").write_text("broken")
    with pytest.raises(UserError, match="No part gave a file"):
        job(tmp_path / "in/0", "none")


def test_whole_images_are_held_out_and_small_ones_train(tmp_path):
    for number, size in enumerate([(300, 520), (300, 520), (1, 200), (300, 520)]):
        image(tmp_path / f"photos/{number}.png", *size, seed=number)
    (tmp_path / "photos/9.png").write_text("The last file cannot be the one that is held out.")
    command("prepare", "flowsr", tmp_path / "photos", "--out", tmp_path / "data", "--procs", 1, "data.held_out=1e-9")
    data = PreparedData(str(tmp_path / "data"))
    assert (len(data.train), [record["pixels"].shape for record in data.held_out.scan()]) == (13, [(300, 520, 3)])
    training = train_tiny(tmp_path / "run", f"data.path={tmp_path / 'data'}", "train.steps=2", "train.global_batch=13")
    assert training.updaters.skipped()["nonfinite"] == 0
    assert command("sample", tmp_path / "run", "--out", tmp_path / "out")["files"] == ["000000.png", "grid.png"]


def test_a_flat_validation_folder_counts_together_with_training_classes(tmp_path):
    for name in ("train/cats/a.png", "train/dogs/a.png", "val/b.png", "val/c.png"):
        image(tmp_path / "photos" / name, 12, 12)
    task = train_tiny(tmp_path / "run", f"data.path={tmp_path / 'photos'}", "train.steps=1").task
    assert (len(task.load_data()), len(task.load_held_out())) == (2, 2)


def test_classes(tmp_path):
    for name in ("cats/a.png", "cats/b.png", "dogs/a.png"):
        image(tmp_path / "photos" / name, 12, 12)
    settings = (f"data.path={tmp_path / 'photos'}", "data.held_out=0", "train.steps=5")
    with pytest.raises(UserError, match=r"Set model.num_classes=2"):
        train_tiny(tmp_path / "few", *settings, "model.num_classes=1")
    train_tiny(run := tmp_path / "run", *settings, "model.num_classes=2")
    with pytest.raises(UserError, match=r"Add sample.label"):
        upscaled(run, tmp_path / "photos", tmp_path / "out")
    cat, dog = (upscaled(run, tmp_path / "photos/dogs", tmp_path / "out", f"sample.label={n}") for n in (0, 1))
    assert not np.array_equal(cat["a_x2.png"], dog["a_x2.png"])


def test_an_unconditional_model_draws_without_data_and_cannot_upscale(tmp_path):
    unconditional = ("ir.sigma_pertubation=1", "fm_model.use_cond=false")
    train_tiny(tmp_path / "run", "train.steps=1", "preview.every_steps=1", *unconditional)
    files = command("sample", tmp_path / "run", "--count", 2, "--out", tmp_path / "out", "data.builtin=null")["files"]
    first, second, _ = (np.asarray(Image.open(tmp_path / "out" / name)) for name in files)
    assert first.shape == (8, 8, 3)
    assert not np.array_equal(first, second)
    with pytest.raises(UserError, match="cannot upscale"):
        upscaled(tmp_path / "run", tmp_path / "out", tmp_path / "larger")


@pytest.fixture(scope="module")
def checkpoint(run, tmp_path_factory):
    """As the original saves one for pre-emption: unnamed averages, raw weights, and a NumPy number."""
    averages = [parameter.detach() for parameter in load_trained(Run(str(run))).model.parameters()]
    raw = load_trained(Run(str(run)), None, ["sample.ema=false"]).model.state_dict()
    content = {
        "optimizer": {"param_groups": [{"lr": np.float64(1e-4)}]},
        "model": {f"module._orig_mod.{name}": tensor for name, tensor in raw.items()},
        "ema": {"decay": 0.9999, "num_updates": 41, "shadow_params": averages},
        "step": 41,
    }
    torch.save(content, file := tmp_path_factory.mktemp("original") / "checkpoint.pth")
    return file


def test_a_checkpoint_imports_exports_and_fine_tunes_by_its_averages(run, checkpoint, tmp_path):
    command("import", "flowsr", "--weights", checkpoint, "--out", tmp_path / "a", *TOLD, "fm_model.distilled=false")
    command("export", tmp_path / "a", "--out", file := tmp_path / "a.safetensors")
    command("import", "flowsr", "--weights", file, "--out", tmp_path / "b")
    train_tiny(tmp_path / "c", f"init.path={checkpoint}", "optim.lr=0", "train.steps=1")
    for copy in (tmp_path / "b", tmp_path / "c"):
        torch.testing.assert_close(read_weights(str(copy)).content, read_weights(str(run)).content, rtol=0, atol=0)
    assert changed_fixed_keys(latest_settings(Run(str(tmp_path / "b"))), FAMILY.resolve("tiny")) == []
    with pytest.raises(UserError, match="Add --input"):
        command("sample", tmp_path / "b", "--out", tmp_path / "out")
    image(tmp_path / "sharp/a.png", 12, 12)
    sharp = f"data.val_path={tmp_path / 'sharp'}"
    assert scores(tmp_path / "b", sharp) | {"loss": 0} == pytest.approx(scores(run, sharp) | {"loss": 0}, rel=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--preset", "tiny"], r"Add ir.sigma_pertubation=.*ir.degradation=.*fm_model.distilled="),
        ([*TOLD, "fm_model.distilled=false", "model.num_res_blocks=2"], r"has \d+ tensors, and the model"),
        ([*TOLD, "fm_model.distilled=false", "model.num_channels=32"], "does not fit"),
    ],
)
def test_a_checkpoint_without_its_settings_is_refused(checkpoint, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        command("import", "flowsr", "--weights", checkpoint, "--out", tmp_path / "run", *words)
    assert not (tmp_path / "run").exists()


def test_an_imported_student_samples_in_one_step_and_does_not_train_without_a_teacher(checkpoint, tmp_path):
    command(
        "import", "flowsr", "--weights", checkpoint, "--out", run := tmp_path / "run", *TOLD, "fm_model.distilled=1"
    )
    sharp, smooth = scores(run), scores(run, "sample.one_step_t=0")
    assert (sharp["nfe"], "loss" in sharp) == (1, False)
    assert sharp["psnr"] != smooth["psnr"]
    with pytest.raises(UserError, match="distilled student"):
        FAMILY.restore(latest_settings(Run(str(run)))).check_world_size(1)


@torch.no_grad()
def test_a_warm_start_computes_what_the_diffusion_model_did(tmp_path):
    source = Flow(FAMILY.resolve("tiny", None, ["fm_model.use_cond=false"])).eval()
    for parameter in source.parameters():
        parameter.normal_(0, 0.1)
    torch.save(source.state_dict(), file := tmp_path / "diffusion.pt")
    with torch.enable_grad():
        model = train_tiny(tmp_path / "run", f"init.path={file}", "optim.lr=0", "train.steps=1").model.eval()
    x, condition, times = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.rand(2)
    torch.testing.assert_close(model.velocity(x, times, condition), source.velocity(x, times, condition))
    with pytest.raises(UserError, match="without the condition"):
        original_tensors(Weights({"ema": {"shadow_params": list(source.parameters())}}), model.state_dict(), True)


def test_presets_say_where_to_get_the_files_that_they_need(tmp_path):
    for preset, message in (("ffhq", r"ffhq_10m.pt.*init.name=null"), ("ir_fm_DIV2K", "Download .*alexnet-owt")):
        with pytest.raises(UserError, match=message):
            check_inputs(FAMILY.resolve(preset, None, [f"data.path={tmp_path}"]))
    check_inputs(FAMILY.resolve("ffhq", None, [f"data.path={tmp_path}", "init.name=null"]))
    default_data_path(config := FAMILY.resolve("ffhq"), "s3://bucket")
    assert config.starting_inputs() == {"init.path": "s3://bucket/weights/ffhq_10m.pt"}


def imported(tmp_path, text, *flags):
    (file := tmp_path / "original.yml").write_text(text)
    command("import", "flowsr", "--out", tmp_path / "run", "--", "--opt", file, *flags)
    return FAMILY.restore(Run(str(tmp_path / "run")).base_config())


def test_the_originals_overrides_win_and_its_key_is_not_stored(tmp_path):
    text = "wandb_key: hunter2\nnetwork: {zero_init: False, model_path: warm.pt}\ndataset: {use_aug: True}"
    flags = ["dataset.use_aug=false", "optim.lr_decay=100", "dataset.train_path=['a b']", "optim.grad_clip=-1"]
    config = imported(tmp_path, text, "--overrides", *flags)
    assert (config.data.use_aug, config.data.path, config.init.path) == (False, "a b", "warm.pt")
    assert (config.schedule.name, config.schedule.decay_after, config.optim.clip_norm) == ("inverse_sqrt", 100, None)
    assert "hunter2" not in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("boot: {distil_loss: pinn}", "only v_boot"),
        ("network: {model_arch: SongUNet}", "only guided_unet"),
        ("train: {max_step: 5}", "Did you mean 'train.max_steps'"),
        ("dataset: {batch_size: many}", "whole number"),
    ],
)
def test_configs_that_cannot_train_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, text)


@pytest.mark.skipif(not ORIGINAL.exists(), reason="The original's config is not in GENK8S_TEST_FILES.")
def test_the_originals_config_is_our_preset(tmp_path):
    ours, theirs = dataclasses.asdict(FAMILY.resolve("ir_fm_DIV2K")), imported(tmp_path, ORIGINAL.read_text())
    ours["data"] |= {"path": "../DIV2K_train_HR", "val_path": "../DIV2K_valid_HR"}
    ours["train"]["global_batch"], ours["model"]["channel_mult"] = 32, [1, 1, 2, 2, 4, 4]
    # The file is the second of the preset's two stages.
    ours["optim"]["lr"], ours["schedule"]["drop_at"] = 1e-5, []
    ours["track"] |= {"tensorboard": True, "wandb_entity": theirs.track.wandb_entity}
    assert dataclasses.asdict(theirs) == ours


def test_the_div2k_preset_has_both_stages():
    config = FAMILY.resolve("ir_fm_DIV2K")
    rates = [config.optim.lr * FlowSrTask(config, {}).lr_factor(step, 400_000) for step in (500, 299_999, 300_000)]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-5])


def test_a_students_config_names_its_teacher(tmp_path):
    text = (
        "boot: {t_step: 0.1, distil_loss: v_boot}\ntrain: {pre_train_model: t.pth, loss_type: l1}\noptim: {warmup: 9}"
    )
    config = imported(tmp_path, text + "\nnetwork: {zero_init: False, model_path: warm.pt}")
    assert (config.distill.teacher, config.distill.t_step, config.loss.type) == ("t.pth", 0.1, "l2")
    assert (config.starting_inputs(), config.schedule.warmup_steps) == ({"distill.teacher": "t.pth"}, 9)


def test_restorations_are_scored_against_their_originals(run):
    report = command("eval", run, "eval.count=100", "eval.held_out_count=0", "eval.resolution=14")
    assert report["counts"]["drawn"] == report["counts"]["real"] == 16
    assert report["scores"]["fd_dinov2"] > 0
