"""Translate the original's YAML, flags and checkpoints, and guided diffusion's weights, to our settings and tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from genk8s_trainers.config.files import parse_yaml
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr.model import FIRST_CONVOLUTION
from genk8s_trainers.inputs import exists
from genk8s_trainers.interop.state_dicts import Saved, took_averages
from genk8s_trainers.interop.upstream import Original, whole_number
from genk8s_trainers.interop.weights import Weights


def _moved(theirs: str, ours: str, names: str) -> dict[str, str]:
    return {f"{theirs}.{name}": f"{ours}.{name}" for name in names.split()}


_RENAMED = {
    **_moved("dataset", "data", "resize_size random_crop val_img_size random_crop_val use_aug"),
    **_moved("ir", "ir", "degradation mode scale_factor sigma_y sigma_pertubation calc_LPIPS"),
    **_moved("fm_model", "fm_model", "flow_t_schedule use_cond T eps"),
    **_moved("network", "model", "num_channels num_res_blocks attention_resolutions dropout channel_mult"),
    **_moved("network", "model", "resblock_updown use_group_norm use_attention use_input_skip"),
    **_moved("train", "loss", "weight_schedule reduce_mean"),
    **_moved("optim", "optim", "lr beta1 beta2 eps weight_decay"),
    **_moved("sample", "sample", "use_ode_sampler sample_N ode_tol noise_var rho rk2_r one_step_t"),
    **_moved("boot", "distill", "t_min t_max t_step teacher_solver rk2_r lambda_distil lambda_align lambda_boundary"),
    "seed": "train.seed",
    "wandb_project": "track.wandb_project",
    "wandb_entity": "track.wandb_entity",
    "use_tensorboard": "track.tensorboard",
    "dataset.img_size": "model.img_size",
    "dataset.num_classes": "model.num_classes",
    "dataset.num_workers": "data.workers",
    "dataset.train_path": "data.path",
    "dataset.val_path": "data.val_path",
    "network.ema_rate": "ema.decay",
    "train.max_steps": "train.steps",
    "train.loss_type": "loss.type",
    "train.compile": "train.compile",
    "train.record_iters": "log.every_steps",
    "train.validate_iters": "eval.every_steps",
    "train.snapshot_freq_for_preemption": "checkpoint.every_steps",
    "train.snapshot_freq": "checkpoint.snapshot_every",
    "optim.optimizer": "optim.name",
    "optim.grad_clip": "optim.clip_norm",
    "optim.warmup": "schedule.warmup_steps",
    "sample.num_sample": "preview.count",
    "sample.num_psnr_sample": "eval.held_out_count",
    "sample.psnr_batch_size": "sample.batch",
    "sample.use_one_step": "fm_model.distilled",
}
_UNUSED = (
    *(f"network.{key}" for key in ("num_heads", "skip_mode", "depth_per_layer", "patch_size", "window_size")),
    *("sample.eta", "ir.calc_FID"),
)
_ONLY = {
    "network.model_arch": "guided_unet",
    "network.in_channels": "3",
    "network.out_channels": "3",
    "boot.distil_loss": "v_boot",
}
_NOTHING = (None, "", "null", "None", "~")
_RELEASED = {
    (128, 362): {"model.num_res_blocks": 1, "model.attention_resolutions": [16]},
    (256, 566): {"model.num_res_blocks": 2, "model.attention_resolutions": [32, 16, 8]},
}
"""The published networks, by their width and their count of tensors."""
_REQUIRED = {
    "ir.sigma_pertubation": "the noise level, such as 0.2",
    "ir.degradation": "sr_interp, sr_avp, noise or realsr",
    "fm_model.distilled": "true for a one-step student, false for a teacher",
}


def original_settings(original: Original) -> dict[str, Any]:
    if path := original.take("--opt"):
        original.read_config(Path(str(path)))
    words = original.take("--overrides", [])
    original.override(words if isinstance(words, list) else [words])
    settings = original.rename(_RENAMED)
    for name, only in _ONLY.items():
        if (value := original.take(name, only)) != only:
            raise UserError(f"{name} is {str(value)[:80]!r}, but only {only} can be trained. Correct or remove it.")
    _translate_student(original, settings)
    _translate_data(original, settings)
    _translate_training(original, settings)
    _translate_start(original, settings)
    original.drop("the original never reads them either", *_UNUSED)
    original.drop("--out is the run's name and place", "work_dir", "expr")
    original.drop("a secret is never stored; set WANDB_API_KEY", "wandb_key")
    original.drop("progress is always logged, and results are PNG", "train.progress", "sample.file_ext")
    original.drop("realsr has fixed ranges, and reads data.path", "degradation.*", "data.train.*", "data.val.*")
    original.drop("--weights names the checkpoint", "sample.pre_train_model", "train.resume_from")
    if original.weights:
        settings |= {"init.path": None, "init.name": None}
        if not original.weights.settings:
            settings = _inferred_settings(original, original.weights) | settings
    return settings


def _translate_student(original: Original, settings: dict[str, Any]) -> None:
    if any(key.startswith("distill.") for key in settings) or _is_true(settings.get("fm_model.distilled")):
        # The original distils with squared errors, whatever its `train.loss_type` says.
        settings |= {"fm_model.distilled": True, "loss.type": "l2"}
        teacher = original.take("train.pre_train_model")
        # A trained student can be used without its teacher, whose path is often that of another machine.
        if teacher not in _NOTHING and (original.weights is None or exists(str(teacher))):
            settings["distill.teacher"] = teacher
        elif teacher not in _NOTHING:
            original.dropped["train.pre_train_model"] = (
                "there is no such teacher here; to train on, add distill.teacher"
            )
    elif original.has_config:
        settings.setdefault("fm_model.distilled", False)


def _translate_data(original: Original, settings: dict[str, Any]) -> None:
    for key in ("data.path", "data.val_path"):
        value = settings.get(key)
        folders = parse_yaml(value, key) if isinstance(value, str) and value.startswith("[") else value
        if isinstance(folders, list):
            settings[key] = folders[0] if len(folders) == 1 else None
            if len(folders) > 1:
                original.notes.append(
                    f"{key} takes one folder. Link the {len(folders)} into one, and add {key}=FOLDER."
                )
    if "model.img_size" in settings:
        settings["data.image_size"] = settings["model.img_size"]
    original.drop("a crop that is not random is the middle", "dataset.center_crop", "dataset.center_crop_val")


def _translate_training(original: Original, settings: dict[str, Any]) -> None:
    batch, accumulation = original.take("dataset.batch_size"), original.take("train.accumulation_steps", "1")
    if batch is not None:
        size = whole_number(batch, "dataset.batch_size") * whole_number(accumulation, "train.accumulation_steps")
        settings["train.global_batch"] = size
        original.notes.append(
            f"The original's batch of {size} is for each GPU. Set train.global_batch for all of them."
        )
    if "optim.lr" in settings:
        settings["schedule.drop_at"] = []
    if "optim.name" in settings:
        settings["optim.name"] = str(settings["optim.name"]).lower()
    if str(settings.get("optim.clip_norm")).startswith("-"):
        settings["optim.clip_norm"] = None
    if decay := whole_number(original.take("optim.lr_decay", "0"), "optim.lr_decay"):
        settings |= {"schedule.name": "inverse_sqrt", "schedule.decay_after": decay}
    uses_amp, kind = _is_true(original.take("train.use_amp", "true")), original.take("train.amp_dtype", "fp32")
    settings["train.precision"] = kind if uses_amp else "fp32"
    if "eval.every_steps" in settings:
        settings["preview.every_steps"] = settings["eval.every_steps"]
    if settings.get("track.wandb_project") not in _NOTHING:
        settings |= {"track.wandb": True, "track.tensorboard": False}
    if settings.get("sample.use_ode_sampler") != "euler" and "sample.noise_var" in settings:
        settings["sample.noise_var"] = 0


def _translate_start(original: Original, settings: dict[str, Any]) -> None:
    is_fresh, warm = _is_true(original.take("network.zero_init", "true")), original.take("network.model_path")
    if (tuned := original.take("train.pre_train_model")) not in _NOTHING:
        settings |= {"init.path": tuned, "schedule.warmup_steps": 0}
    elif not (is_fresh or _is_true(settings.get("fm_model.distilled"))):
        if not warm:
            raise UserError("network.zero_init is off, but network.model_path is empty. Name the file, or turn it on.")
        settings["init.path"] = warm
    elif original.has_config:
        settings["init.name"] = None


def _inferred_settings(original: Original, weights: Weights) -> dict[str, Any]:
    """Infer what settings can be read from the original's weights, and require the user to give the rest."""
    for key, meaning in _REQUIRED.items():
        original.require(key, meaning)
    averages, tensors = _averages(weights), weights.around(FIRST_CONVOLUTION).tensors
    first = next((tensor for tensor in averages if tensor.ndim == 4), tensors.get(FIRST_CONVOLUTION))
    if first is None or first.ndim != 4:
        raise UserError(
            f"{weights.source} holds no guided-diffusion UNet. {weights.contents()}\nCheck that it is the right file."
        )
    if original.has_config:
        return {}
    original.notes.append("Unless they are given, ir.scale_factor and ir.sigma_y are the preset's.")
    sizes = _RELEASED.get((len(first), len(averages or tensors)))
    return {"fm_model.use_cond": first.shape[1] == 6} | ({"model.num_channels": len(first), **sizes} if sizes else {})


def original_tensors(weights: Weights, wanted: Mapping[str, Tensor], averaged: bool) -> dict[str, Tensor]:
    """Return a checkpoint's EMA weights, or the tensors of a plain state dict.

    The original stores its EMA as a list without names, so `wanted` must be the model's parameters in their order.
    """
    if (averages := _averages(weights)) and (averaged or not weights.tensors):
        if len(averages) != len(wanted):
            raise UserError(
                f"{weights.source} has {len(averages)} tensors, and the model {len(wanted)}. "
                "Give the --config or the model.* settings that it was trained with."
            )
        tensors = dict(zip(wanted, averages, strict=True))
        weights.notes.append(took_averages("ema", weights.source, has_trained=bool(weights.tensors)))
    else:
        tensors = weights.network(averaged)
    first = tensors.get(FIRST_CONVOLUTION)
    if first is not None and first.ndim == 4 and (first.shape[1], wanted[FIRST_CONVOLUTION].shape[1]) == (3, 6):
        if averages or weights.settings:
            raise UserError(f"{weights.source} was trained without the condition. Set fm_model.use_cond=false.")
        # Warm start from an unconditional model. Zero weights for the condition leave its output unchanged.
        tensors[FIRST_CONVOLUTION] = F.pad(first, (0, 0, 0, 0, 0, 3))
    return tensors


def _averages(weights: Weights) -> list[Tensor]:
    return Saved(weights.content, weights.source).unnamed_averages


def _is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "on", "1")
