"""MIRA through the commands."""

import base64
import json
import logging

import numpy as np
import pytest
import safetensors.torch
import torch
import trimesh
from PIL import Image

from genk8s.report.previews import previews_of
from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.shared_job import StoredModel
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira import FAMILY
from genk8s_trainers.families.mira.encoders import VitEncoder
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.monitoring.trackers.base import Context
from genk8s_trainers.monitoring.trackers.tensorboard import TensorBoardTracker
from genk8s_trainers.runs import Run
from tests.families.mira.parts import tiny, write_clip
from tests.families.using import command
from tests.support.lpips import write_lpips_files
from tests.support.training import train, weights_of

ORIGINAL_JSON = {
    "camera_embed_dim": 64,
    "decoder_hidden_dim": 64,
    "num_layers": 1,
    "num_heads": 4,
    "triplane_feat_res": 16,
    "triplane_res": 32,
    "triplane_dim": 20,
    "rendering_samples_per_ray": 50,
    "camera_matrix_dim": 20,
    "render_size": 128,
    "source_size": 128,
    "focal_length": 0.75,
    "principal_point": 0.5,
    "supervision_k": 4,
    "lpips_net": "alex",
    "batch_size": 4,
    "learning_rate": 4e-4,
    "weight_decay": 0.005,
    "num_epochs": 1000,
    "save_every_epoch": 10,
    "model_preloading_strategy": "latest",
    "model_save_path": "checkpoints",
    "data_dir": "",
}


def train_tiny(out, *overrides):
    return train(out, "train.micro_batch=8", *overrides, family="mira", preset="tiny")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train_tiny(out := tmp_path_factory.mktemp("mira") / "run", "train.steps=80", "preview.every_steps=80")
    return out


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"))


def test_training_learns_the_silhouettes_of_held_out_objects_and_previews_them(run):
    scores = command("eval", run)["scores"]
    assert scores.keys() == {"psnr", "ssim", "silhouette_iou"} and scores["silhouette_iou"] > 0.5
    assert Image.open(next(run.glob("previews/*/turntable.gif"))).n_frames > 1
    assert Image.open(next(run.glob("previews/*/views.png"))).width == 7 * 62 + 2


def test_the_turntable_moves_in_the_report_and_in_tensorboard(run, tmp_path):
    content = next(run.glob("previews/*/turntable.gif")).read_bytes()
    assert previews_of(Run(str(run)))["turntable.gif"][-1].content.endswith(base64.b64encode(content).decode())
    tracker = TensorBoardTracker(Context(Run(str(run)), 1, {}, tmp_path), "id")
    tracker.previews(80, {"turntable.gif": content})
    assert content in tracker.end_segment("1")["events.out.tfevents.1"]


def test_lpips_and_clip_are_scored_when_they_are_given(run, clip, tmp_path):
    folder = write_lpips_files(tmp_path, "alex").folder
    sizes = "render.size=32", "data.image_size=32", "eval.held_out_count=1"
    scores = command("eval", run, f"lpips.folder={folder}", f"eval.clip={clip}", *sizes)["scores"]
    assert scores["lpips"] > 0 and 0 < scores["clip_similarity"] < 1


def test_a_image_gives_a_video_and_meshes_as_its_padded_copy_on_white_does(run, tmp_path):
    pixels = np.zeros((8, 4, 4), np.uint8)
    pixels[2:6] = (200, 0, 0, 255)
    Image.fromarray(pixels).save(tmp_path / "tall [1].png")
    plain = np.full((8, 8, 3), 255, np.uint8)
    plain[2:6, 2:6] = (200, 0, 0)
    Image.fromarray(plain).save(tmp_path / "plain.png")
    for name in ("tall [1]", "plain"):
        settings = "sample.formats=[mp4,ply,glb]", "sample.mesh_threshold=1"
        report = command("sample", run, "--input", tmp_path / f"{name}.png", "--out", tmp_path / name, *settings)
        assert report["files"] == [f"000000-{end}" for end in ("views.png", "turntable.mp4", "mesh.ply", "mesh.glb")]
    assert (tmp_path / "plain/000000-mesh.ply").read_bytes() == (tmp_path / "tall [1]/000000-mesh.ply").read_bytes()
    assert trimesh.load(tmp_path / "plain/000000-mesh.glb", force="mesh").volume > 0.1


def test_a_job_writes_the_same_files_as_the_client_and_a_broken_image_keeps_its_number(run, tmp_path):
    (source := tmp_path / "images").mkdir()
    Image.new("L", (5, 9), 90).save(source / "a.png")
    (source / "b.png").write_bytes(b"x")
    Image.new("RGB", (9, 5), "red").save(source / "c.png")
    settings = [f"sample.input={source}", "sample.formats=[]", "sample.batch=1"]
    command("sample", run, "--out", tmp_path / "desk", *settings)
    Sample(StoredModel(str(run), None, settings, None), str(tmp_path / "meeting"), None, str(tmp_path / "job"))()
    desk, job = ({file.name: file.read_bytes() for file in tmp_path.glob(f"{name}/0*")} for name in ("desk", "job"))
    assert desk == job and desk.keys() == {"000000-views.png", "000002-views.png"}


def test_an_import_of_an_export_has_the_runs_lens_and_draws_the_same(tmp_path):
    train_tiny(tmp_path / "run", "train.steps=1", "data.focal_length=2", "data.principal_point=0.4")
    command("export", tmp_path / "run", "--out", tmp_path / "model.safetensors")
    command("import", "mira", "--weights", tmp_path / "model.safetensors", "--out", tmp_path / "back")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    for name in ("run", "back"):
        command("sample", tmp_path / name, "--input", tmp_path / "red.png", "--out", tmp_path / f"of-{name}")
    first, second = ((tmp_path / f"of-{name}/000000-turntable.gif").read_bytes() for name in ("run", "back"))
    assert first == second


def test_an_empty_field_gives_a_message_and_no_mesh(run, caplog):
    trained = load_trained(Run(str(run)), None, ["sample.formats=[ply,glb]"])
    trained.model.renderer.decoder.net[6].bias.data[0] = -1e4
    with torch.no_grad(), caplog.at_level(logging.WARNING):
        assert list(dict(trained.task.sample(trained.model, 1))) == ["000000-views.png"]
    assert "has no mesh" in caplog.text and "sample.mesh_threshold" in caplog.text


def test_the_originals_recipe_resumes_bit_for_bit_and_stores_nothing_frozen(tmp_path, clip, monkeypatch):
    # A real encoder is far above the size up to which frozen weights are stored.
    monkeypatch.setattr("genk8s_trainers.engine.frozen._SMALL_BYTES", 0)
    recipe = (
        *("optim.name=adamw8bit", "train.precision=fp16", "model.decoder_hidden_dim=32", "data.min_crop_area=0.5"),
        *("loss.lpips_weight=2", f"lpips.folder={write_lpips_files(tmp_path, 'alex').folder}", f"encoder.name={clip}"),
        *("render.size=31", "render.chunk_points=4000", "data.views=1", "train.global_batch=1", "train.steps=4"),
    )
    whole = train_tiny(tmp_path / "whole", *recipe).training
    assert whole.updaters.skipped()["nonfinite"] < 2
    assert any(tensor.dtype == torch.uint8 for tensor in whole.state.groups["optimizer"].values())
    train_tiny(tmp_path / "resumed", *recipe, "train.stop_at=2")
    train_tiny(tmp_path / "resumed", *recipe)
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "whole")
    assert {name.split(".")[0] for name in read_weights(str(tmp_path / "whole")).tensors} == {"transformer", "renderer"}


def test_the_demos_encoder_loads_by_its_hub_name_and_others_are_refused(tmp_path):
    assert VitEncoder("facebook/dinov2-small", 28)(torch.zeros(1, 3, 28, 28)).shape == (1, 5, 384)
    with pytest.raises(UserError, match="Set it to 140"):
        VitEncoder("facebook/dinov2-small", 128)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match=r"is a gpt2 model. Set encoder.name"):
        VitEncoder(str(tmp_path), 28)


def test_the_originals_json_gives_our_preset(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ORIGINAL_JSON))
    report = command(
        "import", "mira", "--config", tmp_path / "config.json", "--out", tmp_path / "run", "train.global_batch=64"
    )
    assert FAMILY.restore(Run(str(tmp_path / "run")).base_config()) == FAMILY.resolve("small")
    assert "focal_length is now 1.09375" in report["notes"][0]
    (tmp_path / "config.json").write_text(json.dumps(ORIGINAL_JSON | {"triplane_res": 48}))
    with pytest.raises(UserError, match="twice triplane_feat_res"):
        command("import", "mira", "--config", tmp_path / "config.json", "--out", tmp_path / "other")


def test_an_export_and_a_checkpoint_of_the_original_import_as_the_same_weights(run, tmp_path):
    command("export", run, "--out", tmp_path / "model.safetensors")
    command("import", "mira", "--weights", tmp_path / "model.safetensors", "--out", tmp_path / "back")
    with pytest.raises(UserError, match="Give one with --input"):
        command("sample", tmp_path / "back", "--out", tmp_path / "samples")
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state["transformer.encoder.model.layernorm.bias"] = torch.zeros(3)
    torch.save({"epoch": 9, "model_state_dict": state, "wandb_run_id": "x"}, tmp_path / "checkpoint_9.pt")
    command(
        "import", "mira", "--weights", tmp_path / "checkpoint_9.pt", "--out", tmp_path / "theirs", "encoder.name=null"
    )
    for name in ("back", "theirs"):
        torch.testing.assert_close(
            read_weights(str(tmp_path / name)).tensors, read_weights(str(run)).tensors, rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.num_heads=3", "multiple of model.num_heads"),
        ("loss.patch_size=13", "more than render.size"),
        ("loss.lpips_weight=1", "needs 31 pixels"),
        ("data.distance=[3,2]", "least and the greatest"),
        ("sample.camera=[0,0,2]", "off the z axis"),
    ],
)
def test_settings_that_cannot_work_fail_in_the_client(override, message):
    with pytest.raises(UserError, match=message):
        tiny(override)
