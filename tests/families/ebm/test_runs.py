import io
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.shared_job import StoredModel
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from tests.families.using import command, samples
from tests.support.training import train, weights_of

QUICK = ("sample.respacing=6", "sample.moves=2", "sample.plot_points=0")
MEANING = ("model.form=energy_dae", "diffusion.noise_schedule=squaredcos_cap_v2", "diffusion.steps=100")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ebm")
    for name, settings in {
        "tiny": ["train.steps=20", "preview.every_steps=20"],
        "plain": ["train.steps=2", "model.form=epsilon", "model.learn_sigma=true"],
        "linear": ["train.steps=1", "diffusion.noise_schedule=linear"],
        "small": ["train.steps=1", "data.image_size=5", "model.label_encoder=none"],
    }.items():
        train(folder / name, "train.micro_batch=8", *settings, family="ebm", preset="tiny")
    for name in ("ring", "bar"):
        settings = f"data.builtin={name}", "train.steps=4", "checkpoint.keep_steps=2", "preview.every_steps=0"
        train(folder / name, *settings, "schedule.warmup_steps=0", *QUICK, family="ebm")
    return folder


@pytest.fixture(autouse=True)
def _beside_the_runs(trained, monkeypatch):
    monkeypatch.chdir(trained)


def sample(out, line):
    report = command("sample", *line.split(), "--count", 3, "--out", out)
    return {name: (out / name).read_bytes() for name in report["files"]}


def table(content):
    return np.genfromtxt(io.BytesIO(content), delimiter=",", names=True)


def test_it_previews_and_takes_the_classes_in_turn():
    assert Run("tiny").previews() == {20: ["previews/0000000020/samples.png"]}
    drawn = samples("tiny", indices=range(5, 6))
    assert list(drawn) == ["000005.png", "grid.png"]
    assert drawn["000005.png"].shape == (8, 8, 3)
    for label, is_same in {"columns": True, "1": True, "1/columns": True, "rows": False}.items():
        named = samples("tiny", f"sample.labels={label}", indices=range(5, 6))
        assert np.array_equal(named["000005.png"], drawn["000005.png"]) == is_same
    assert samples("small")["000003.png"].shape == (5, 5, 3)


def test_two_labels_are_drawn_by_hmc_with_a_rate_for_each_level(tmp_path):
    files = sample(tmp_path, "tiny sample.labels=rows,checks sample.batch=2 sample.target_acceptance=0.6")
    assert list(files) == ["000000.png", "000001.png", "000002.png", "grid.png", "acceptance.csv"]
    report = table(files["acceptance.csv"])
    assert report[["chains", "level"]].tolist() == [(2, 74), (2, 50), (1, 74), (1, 50)]
    assert ((report["rate"] >= 0) & (report["rate"] <= 1)).all()


def test_metropolis_ignores_the_training_precision(tmp_path):
    for sampler, is_same in {"mala": True, "ula": False}.items():
        line = f"ring --with bar sample.sampler={sampler}"
        full, half = (sample(tmp_path, f"{line} train.precision={kind}") for kind in ("fp32", "bf16"))
        assert (full == half) == is_same


def test_a_run_without_an_energy_composes_by_uhmc(tmp_path):
    line = "tiny --with plain sample.labels=rows,2/checks"
    assert sample(tmp_path, line) == sample(tmp_path, f"{line} sample.sampler=uhmc")
    assert sample(tmp_path, line) != sample(tmp_path, "tiny sample.labels=rows,checks sample.sampler=uhmc")


def test_runs_compose_alike_in_the_client_and_in_a_job_whose_pods_agree_on_the_steps(tmp_path):
    desk = sample(tmp_path / "desk", "ring --with bar")
    assert desk["points.csv"] != sample(tmp_path / "alone", "ring sample.sampler=hmc")["points.csv"]

    def job(name):
        Sample(StoredModel("ring", None, [], None, ["bar"]), str(tmp_path / name), 3, str(tmp_path / f"{name}.out"))()
        return {file.name: file.read_bytes() for file in (tmp_path / f"{name}.out").glob("[!.]*")}

    assert job("first") == desk
    assert json.loads((tmp_path / "first/step.json").read_text()) == {"step": 4, "with": [4]}
    (tmp_path / "late").mkdir()
    (tmp_path / "late/step.json").write_text('{"step": 4, "with": [2]}')
    assert job("late")["points.csv"] != desk["points.csv"]


def test_a_2d_composition_is_plotted_and_scored(tmp_path):
    files = sample(tmp_path, "ring --with bar sample.plot_points=20 sample.operation=negation")
    assert len(table(files["points.csv"])) == 3
    assert Image.open(io.BytesIO(files["comparison.png"])).size == (3 * 270, 306)
    scores = command("eval", "bar", "eval.count=20", "eval.held_out_count=32", "sample.sampler=ula")["scores"]
    assert set(scores) == {"loss", "hit_reverse", "hit_ula"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plain sample.sampler=hmc", "needs an energy, and this run"),
        ("plain sample.operation=mixture sample.labels=0,1 sample.mixture_sharpness=2", "sharpness needs an energy"),
        ("plain sample.operation=mixture sample.labels=0,1 sample.shares=1", "each term, in this order: rows, columns"),
        ("plain sample.labels=0,1 sample.shares=1,2", "needs sample.operation=mixture"),
        ("plain --input .", "no input unless it is an upsampler"),
        ("plain sample.target_acceptance=0.5", "no acceptance rate"),
        ("tiny --with plain sample.sampler=mala", "needs an energy, and .*plain"),
        ("tiny --with linear", "noise_schedule=linear"),
        ("tiny --with small", "image_size=5"),
        ("tiny --with ring", "network=mlp"),
        ("tiny --with ./nowhere", "no run"),
        ("tiny sample.labels=colums", "Did you mean 'columns'"),
        ("tiny sample.labels=4", "rows, columns, checks, blocks"),
        ("tiny sample.labels=2/rows", "run 2 of 1"),
        ("small sample.labels=0", "run 1: none"),
        ("tiny sample.labels=rows sample.operation=negation", "two terms"),
        ("tiny sample.sampler=ula sample.target_acceptance=0.5", "no rate to tune"),
        ("tiny sample.respacing=101", "101 of a section's 100"),
        ("tiny sample.respacing=ddim99", "no stride"),
        ("tiny sample.respacing=fast", "ddim25"),
        ("bar sample.sampler=ula sample.step_size=1e18", "diverged"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(line, words, tmp_path):
    with pytest.raises(UserError, match=words):
        sample(tmp_path, line)
    assert not list(tmp_path.iterdir())


def test_other_families_refuse_companions(tmp_path):
    train(tmp_path / "vq", "train.steps=1", family="vq", preset="tiny")
    for line, words in {
        f"tiny --with {tmp_path}/vq": "run of vq",
        f"{tmp_path}/vq --with {tmp_path}/vq": "one run",
    }.items():
        with pytest.raises(UserError, match=words):
            sample(tmp_path / "out", line)


@pytest.mark.parametrize(
    ("preset", "line", "words"),
    [
        ("blender64", "model.learn_sigma=true", "needs model.form=epsilon"),
        ("blender64", "model.use_checkpoint=true train.compile=true", "cannot be compiled"),
        ("blender64", "model.label_encoder=relation", "multiple of 3"),
        ("blender64", "model.num_classes=3,4", "takes 1 numbers"),
        ("blender64", "model.num_channels=48", "multiple of 32"),
        ("blender64", "model.num_head_channels=100", "num_head_channels=100"),
        ("blender64", "model.channel_mult=[] data.image_size=48", "Set model.channel_mult"),
        ("blender64", "model.num_channels=32 model.channel_mult=1 model.num_head_channels=8", "erases"),
        ("blender64", "diffusion.noise_schedule=linear diffusion.steps=20", "over 20"),
        ("blender64", "data.builtin=ring", "--preset demo"),
        ("demo", "data.path=images", "--preset shapes"),
    ],
)
def test_settings_that_cannot_work_are_refused_in_the_client(preset, line, words):
    with pytest.raises(UserError, match=words):
        FAMILY.resolve(preset, None, line.split())


@pytest.mark.parametrize("run", ["plain", "ring"])
def test_an_export_imports_as_the_same_model(run, tmp_path):
    command("export", run, "--out", file := tmp_path / "model.safetensors")
    assert {"plain": "null_emb.weight", "ring": "a.input.weight"}[run] in safetensors.torch.load_file(file)
    command("import", "ebm", "--weights", file, "--out", tmp_path / "again")
    assert sample(tmp_path / "a", run) == sample(tmp_path / "b", str(tmp_path / "again"))


def test_a_bare_checkpoint_must_be_told_its_form_and_noise(tmp_path):
    torch.save(state := load_trained(Run("tiny")).model.network.state_dict(), file := tmp_path / "model-49x1874.pt")

    def bring(*words):
        return command("import", "ebm", "--weights", file, "--preset", "tiny", "--out", tmp_path / "run", *words)

    for words, missing in {
        (): r"model\.form=.*noise_schedule=.*steps=",
        MEANING[:2]: r"Add diffusion\.steps= \([^=]*$",
        ("--", "--energy_mode", "--num_classes", "4,"): r"Add model\.form= \([^=]*$",
    }.items():
        with pytest.raises(UserError, match=missing):
            bring(*words)
    bring(*MEANING, "data.class_names=rows,columns,checks,blocks")
    assert weights_of(tmp_path / "run") == weights_of("tiny")
    assert sample(tmp_path / "a", "tiny") == sample(tmp_path / "b", str(tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    torch.save(state | {"input_blocks.0.0.weight": torch.zeros(8, 6, 3, 3)}, file)
    bring(*MEANING, "model.form=epsilon")
    assert Run(str(tmp_path / "run")).base_config()["model"]["upscale_factor"] == 4


def test_the_originals_command_line_becomes_a_run(tmp_path):
    def bring(name, flags):
        report = command("import", "ebm", "--out", tmp_path / name, "--", *flags.split())
        return FAMILY.restore(Run(str(tmp_path / name)).base_config()), report

    flags = (
        "--data_dir /d -bs 16 --world_size 2 -lr 1e-4 --epochs 50 --num_classes 3, --energy_mode -tgs 8 --uncond_p 0.2"
    )
    config, report = bring("shipped", flags)
    assert (config.train.global_batch, config.train.epochs, config.optim.lr) == (32, 50, 1e-4)
    assert (config.model.form, config.model.num_classes, config.model.label_dropout) == ("energy_dae", [3], 0.05)
    assert (config.data.path, config.preview.guidance, list(report["ignored"])) == ("/d", 8, ["--uncond-p"])
    config, _ = bring("defaults", "--uncond --sampler Rev_Diff")
    assert (config.model.form, config.model.label_encoder, config.optim.lr) == ("epsilon", "none", 2e-5)
    short = "-resume a.pt -p 0.2 -adam_wd 0 -fp16 -cudnn -dev cuda -txt -prompt cube -lowres a.png"
    config, report = bring("short", f"--uncond -upsample -upscale 2 {short}")
    assert (config.model.upscale_factor, config.model.form, len(report["ignored"])) == (2, "epsilon", 9)
    for flags, words in {
        "--uncond -upsample --energy_mode": "needs model.form=epsilon",
        "--uncond --num_classes 3": "exclude",
        "-bs x": "whole",
    }.items():
        with pytest.raises(UserError, match=words):
            bring("refused", flags)


def test_an_upsampler_restores_its_data_and_enlarges_another_runs_samples(tmp_path):
    settings = "model.form=epsilon", "model.upscale_factor=2", "train.steps=60", "train.micro_batch=32"
    train(run := tmp_path / "run", *settings, "preview.every_steps=60", family="ebm", preset="tiny")
    assert Run(str(run)).previews()[60] and set(samples(run, indices=range(1))) == {"000000.png", "grid.png"}
    sample(tmp_path / "drawn", "tiny")
    files = command("sample", run, "--input", tmp_path / "drawn", "--out", tmp_path / "enlarged")["files"]
    assert len(files) == 3 + 1 and Image.open(tmp_path / "enlarged/000000_x2.png").size == (16, 16)
    (tmp_path / "small").mkdir()
    for name, colour in {"red": (220, 50, 40), "blue": (40, 80, 220)}.items():
        Image.new("RGB", (5, 3), colour).save(tmp_path / f"small/{name}.png")
    command("sample", run, "--input", tmp_path / "small", "--out", tmp_path / "large")
    red, blue = (np.asarray(Image.open(tmp_path / f"large/{name}_x2.png"), float) for name in ("red", "blue"))
    assert red.shape == (6, 10, 3) and (red - blue).mean((0, 1))[0] > 50 > -50 > (red - blue).mean((0, 1))[2]
    Image.new("RGB", (100, 100)).save(tmp_path / "large.png")
    with pytest.raises(UserError, match="Shrink it, or train flowsr"):
        command("sample", run, "--input", tmp_path / "large.png", "--out", tmp_path / "none")


def test_a_mixture_of_labels_needs_no_energy_and_each_sample_is_of_its_term():
    mixed = samples("plain", "sample.operation=mixture", "sample.labels=rows,checks", "sample.shares=0,1")
    np.testing.assert_equal(mixed["000003.png"], samples("plain", "sample.labels=checks")["000003.png"])
