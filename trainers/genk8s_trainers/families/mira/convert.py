"""Translate the original's JSON config and checkpoints to our settings and tensors."""

from typing import Any

from torch import Tensor

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira.config import BLENDER_FOCAL_LENGTH
from genk8s_trainers.interop.upstream import Original
from genk8s_trainers.interop.weights import Weights

_SIZES = ("camera_embed_dim", "decoder_hidden_dim", "num_layers", "num_heads", "triplane_feat_res", "triplane_dim")
_RENAMED = {
    **{key: f"model.{key}" for key in _SIZES},
    "rendering_samples_per_ray": "render.samples_per_ray",
    "render_size": "render.size",
    "source_size": "encoder.source_size",
    "focal_length": "data.focal_length",
    "principal_point": "data.principal_point",
    "supervision_k": "data.views",
    "data_dir": "data.path",
    "lpips_net": "loss.lpips_net",
    "batch_size": "train.micro_batch",
    "num_epochs": "train.epochs",
    "learning_rate": "optim.lr",
    "weight_decay": "optim.weight_decay",
}
_SHIPPED_FOCAL_LENGTH = 0.75
_POSITIONS = "transformer.decoder.pos_embed"
_ENCODER = "transformer.encoder."


def original_settings(original: Original) -> dict[str, Any]:
    settings = original.rename(_RENAMED)
    if not settings.get("data.path"):
        settings.pop("data.path", None)
    if _number(original.take("camera_matrix_dim", 20)) != 20:
        raise UserError("camera_matrix_dim must be 20: a pose and four intrinsics. Correct or remove it.")
    side, half = original.take("triplane_res"), settings.get("model.triplane_feat_res")
    if side is not None and half is not None and _number(side) != 2 * _number(half):
        raise UserError("triplane_res must be twice triplane_feat_res. Correct or remove it.")
    if _number(settings.get("data.focal_length")) == _SHIPPED_FOCAL_LENGTH:
        settings["data.focal_length"] = BLENDER_FOCAL_LENGTH
        original.notes.append(
            f"focal_length is now {BLENDER_FOCAL_LENGTH}, which the original's renders have. "
            f"If yours have {_SHIPPED_FOCAL_LENGTH}, add data.focal_length={_SHIPPED_FOCAL_LENGTH}."
        )
    if "train.micro_batch" in settings:
        settings["train.global_batch"] = settings["train.micro_batch"]
        original.notes.append("batch_size is taken as the whole batch. For several GPUs, raise train.global_batch.")
    original.drop("a run resumes by itself from --out", "model_preloading_strategy", "model_save_path")
    original.drop("checkpoint.every_seconds decides when to save", "save_every_epoch")
    if original.weights and not original.weights.settings:
        original.notes.append("The encoder's tensors and the optimiser's state are left out: encoder.name is loaded.")
        if not original.has_config:
            settings = _sizes_of(original.weights) | settings
            original.notes.append("The weights do not tell the heads: taking the preset's. Otherwise give --config.")
    return settings


def trained_tensors(weights: Weights, averaged: bool) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.network(averaged).items() if not name.startswith(_ENCODER)}


def _sizes_of(weights: Weights) -> dict[str, int]:
    state = weights.around(_POSITIONS)
    _, tokens, width = state.shape(_POSITIONS, 3)
    return {
        "model.camera_embed_dim": state.shape("transformer.camera_embeddings.mlp.0.weight", 2)[0],
        "model.decoder_hidden_dim": width,
        "model.num_layers": state.count("transformer.decoder.layers"),
        "model.triplane_feat_res": round((tokens / 3) ** 0.5),
        "model.triplane_dim": state.shape("transformer.decoder.upsample.weight", 4)[1],
        "model.field_dim": state.shape("renderer.decoder.net.0.weight", 2)[0],
    }


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return float("nan")
