"""Translate the flags of the original's scripts, and the label layers in its weights, to our settings."""

from typing import Any

from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.interop.upstream import Original, whole_number
from genk8s_trainers.interop.weights import Weights

_TRAINING = {
    ("--data-dir", "-data"): "data.path",
    ("--batch-size", "-bs"): "train.global_batch",
    ("--learning-rate", "-lr"): "optim.lr",
    ("--epochs", "-epochs"): "train.epochs",
    ("--noise-schedule",): "diffusion.noise_schedule",
    ("--learn-sigma",): "model.learn_sigma",
    ("--log-frequency", "-freq"): "log.every_steps",
    ("--test-batch-size", "-tbs"): "preview.count",
    ("--test-guidance-scale", "-tgs"): "preview.guidance",
    ("--project-name", "-name"): "track.wandb_project",
    ("--seed", "-seed"): "train.seed",
}
_DEFAULTS = {
    "train.global_batch": 1,
    "optim.lr": 2e-5,
    "train.epochs": 60,
    "train.seed": 0,
    "diffusion.noise_schedule": "squaredcos_cap_v2",
    "diffusion.steps": 1000,
    "preview.guidance": 4,
}
_SAMPLERS = {"rev_diff": "reverse", **{name: name for name in ("ula", "mala", "uhmc", "hmc")}}
_UNUSED = (
    *("--resume-ckpt", "--uncond-p", "--adam-weight-decay", "--use-fp16", "--cudnn-benchmark", "--device"),
    *("--data-name", "--use-captions", "--test-prompt", "--buffer", "--buffer-size", "--image-to-upsample"),
    *("-resume", "-p", "-adam-wd", "-fp16", "-cudnn", "-dev", "-txt", "-prompt", "-lowres"),
)
_FIRST_CONVOLUTION = "input_blocks.0.0.weight"
_USUAL_FACTOR = 4


def original_settings(original: Original) -> dict[str, Any]:
    weights = original.weights
    is_bare = weights is not None and not weights.settings
    settings = original.rename({flag: key for flags, key in _TRAINING.items() for flag in flags})
    classes, is_unlabelled = original.take("--num-classes"), original.take("--uncond")
    has_energy, ranks = original.take("--energy-mode"), original.take("--world-size")
    if classes and is_unlabelled:
        raise UserError("--num_classes and --uncond exclude each other. Leave one out.")
    if classes or is_unlabelled:
        # Only a training command has one of these flags, so any flag that is absent had its default.
        settings = _DEFAULTS | {"model.form": "epsilon"} | settings | _labels_of_flag(classes)
    if has_energy:
        # The original has used this flag for both energy forms. With weights, the user must say which it was.
        settings.pop("model.form", None)
        if weights is None:
            settings["model.form"] = "energy_dae"
            original.notes.append("--energy_mode is taken as model.form=energy_dae. Its newest meaning is energy_l2.")
    settings = _upsampler_settings(original) | settings
    if "train.global_batch" in settings:
        batch = whole_number(settings["train.global_batch"], "--batch_size")
        settings |= {"train.global_batch": batch * whole_number(ranks or 1, "--world_size"), "train.micro_batch": batch}
        if not ranks:
            original.notes.append("--batch_size is for each GPU. If there were several, add --world_size.")
    if "log.every_steps" in settings:
        settings["preview.every_steps"] = settings["log.every_steps"]
    if sampler := original.take("--sampler"):
        if (name := str(sampler).lower()) not in _SAMPLERS:
            raise unknown("--sampler", name, _SAMPLERS)
        settings["sample.sampler"] = _SAMPLERS[name]
    if original.take("--ckpt-path") and weights is None:
        raise UserError("Give the checkpoint of --ckpt_path as --weights, before the `--`.")
    original.drop("the original never reads them either", *_UNUSED)
    original.drop("--out holds the checkpoints and previews", "--checkpoints-dir", "-ckpt", "--outputs-dir")
    original.drop("the launcher connects the processes", "--dist-url")
    if weights and is_bare:
        original.require("model.form", "energy_dae, energy_l2 or epsilon")
        original.require("diffusion.noise_schedule", "linear or squaredcos_cap_v2")
        original.require("diffusion.steps", "the levels of noise, 1000 in the original's trainer")
        settings = _inferred_settings(weights) | settings
    return settings


def _upsampler_settings(original: Original) -> dict[str, Any]:
    is_upsampler = original.rename(dict.fromkeys(("--train-upsample", "-upsample"), "is_on"))
    weights = original.weights
    if weights and not weights.settings:
        is_upsampler["is_on"] = weights.around(_FIRST_CONVOLUTION).shape(_FIRST_CONVOLUTION, 4)[1] == 6 or None
    flags = ("--upscale-factor", "-upscale")
    if not is_upsampler.get("is_on"):
        original.drop("only an upsampler has one", *flags)
        return {}
    given = original.rename(dict.fromkeys(flags, "model.upscale_factor"))
    return {"model.upscale_factor": _USUAL_FACTOR, "model.form": "epsilon"} | given


def _labels_of_flag(classes: object) -> dict[str, Any]:
    if not classes:
        return {"model.label_encoder": "none"}
    return {"model.num_classes": [whole_number(str(classes).split(",")[0].strip(), "--num_classes")]}


def _inferred_settings(weights: Weights) -> dict[str, Any]:
    weights = weights.around(_FIRST_CONVOLUTION)
    names = weights.tensors
    sizes = [weights.shape(f"obj_emb.{number}.weight", 2)[0] for number in range(weights.count("obj_emb"))]
    if "rel_emb.weight" in names:
        encoder, sizes = "relation", [*sizes, weights.shape("rel_emb.weight", 2)[0]]
    elif "label_emb.weight" in names:
        is_linear = "label_emb.bias" in names
        encoder, sizes = "position" if is_linear else "class", [weights.shape("label_emb.weight", 2)[is_linear]]
    else:
        encoder = "attributes" if sizes else "none"
    learns_sigma = weights.shape("out.2.weight", 4)[0] == 6
    return {"model.label_encoder": encoder, "model.num_classes": sizes, "model.learn_sigma": learns_sigma}
