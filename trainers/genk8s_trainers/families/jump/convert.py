"""Translate the original's JSON config, training flags and checkpoints to our settings and tensors."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.jump.config import JumpConfig, ModelConfig
from genk8s_trainers.families.jump.data_config import BUILTINS, PUBLISHED_IMAGES, SmoothConfig, SyntheticConfig
from genk8s_trainers.families.jump.diffusion_config import DiffusionConfig
from genk8s_trainers.interop.upstream import Original

# Where the original keeps each set below its root, and the set's size, which turns epochs into steps.
_SETS = {
    "20news": ("20news-bydate_py3", 18_846),
    "nips": ("nips-papers_py3", 7_241),
    "ml_1m": ("ml-1m.zip", 6_040),
    "ml_10m": ("ml-10m.zip", 71_567),
    "ml_20m": ("ml-20m.zip", 138_493),
    "mnist": ("MNIST/raw", 60_000),
    "cifar10": ("cifar-10-batches-py", 50_000),
    "celeba": ("celeba", 202_599),
    "dsprites": ("dsprites", 737_280),
}
# For each key of the original's config, the flag that also sets it and that flag's default.
_FLAGS: dict[str, tuple[str, Any]] = {
    "dataset": ("--dataset", "poisson"),
    "diffusion.type": ("--diffusion-type", "ordinal_jump"),
    "diffusion.continuous": ("--cont", False),
    "trainer.eval_num_samples": ("--num-samples", 30_000),
    **{
        f"{section}.{name}": (f"--{name.replace('_', '-')}", default)
        for section, defaults in {
            "diffusion": {
                "timesteps": 100,
                "decay_schedule": "beta_linear",
                "logsnr_start": 10,
                "logsnr_end": -10,
                "psnr": False,
                "lbd": "auto",
                "loss_type": None,
                "z_rescale": False,
                "p_self_cond": 0,
                "clip_range": None,
                "input_clip": None,
                "normalize": None,
            },
            "model": {"base_dim": 128, "multiplier": 1, "num_layers": 3, "drop_rate": 0}
            | {"transform": "none", "out_activation": "none"},
            "trainer": {
                "batch_size": 128,
                "num_accum": 1,
                "epochs": 100,
                "lr": 1e-4,
                "beta1": 0.9,
                "beta2": 0.999,
                "weight_decay": 0,
                "grad_norm": 1,
                "warmup": 0,
                "use_ema": False,
                "ema_decay": 0.9999,
                "eval_intv": 10,
                "eval_batch_size": 0,
                "chkpt_intv": 100,
            },
        }.items()
        for name, default in defaults.items()  # type: ignore[attr-defined]
    },
}
_RENAMED = {
    **{f"diffusion.{key}": f"diffusion.{key}" for key in settings_of(DiffusionConfig) if key != "signal_stat"},
    **{f"model.{key}": f"model.{key}" for key in settings_of(ModelConfig)},
    **{f"dataset_configs.{key}": f"data.synthetic.{key}" for key in settings_of(SyntheticConfig)},
    **{f"dataset_configs.smooth_dict.{key}": f"data.smooth.{key}" for key in settings_of(SmoothConfig)},
    **{f"dataset_configs.{key}": f"data.{key}" for key in ("tf_idf", "binary", "hflip", "out_type")},
    **{f"trainer.{key}": f"optim.{key}" for key in ("lr", "beta1", "beta2", "weight_decay")},
    "model.time_embedding_dim": "model.temb_dim",
    "trainer.grad_norm": "optim.clip_norm",
    "trainer.epochs": "train.epochs",
    "trainer.batch_size": "train.global_batch",
    "trainer.warmup": "schedule.warmup_steps",
    "--seed": "train.seed",
    "--num-workers": "data.workers",
    "--use-pred": "sample.use_pred",
    "--topk": "sample.top_words",
    "--xsqrt": "preview.xsqrt",
}
_OTHERS = (
    *("diffusion.start", "diffusion.end", "dataset_configs", "dataset_configs.smooth_dict", "--root"),
    *("dataset_configs.subset", "dataset_configs.split"),
)
_ALIASES = {"poisson_jump": "ordinal_jump", "bit_poisson_jump": "bit_jump", "ddpm": "gaussian"}
_NULLS = (None, "", "null", "None", "none")


def original_settings(original: Original) -> dict[str, Any]:
    if path := original.take("--config-path"):
        original.read_config(Path(str(path)))
    given = _given(original)
    settings: dict[str, Any] = {}
    if original.has_config:
        # Start from the defaults, so that keys which the file leaves out do not take the main preset's values.
        defaults, sections = JumpConfig(), ("diffusion", "model")
        settings = {f"{part}.{key}": value for part in sections for key, value in vars(getattr(defaults, part)).items()}
        settings |= {"train.seed": 1234, "data.workers": 0}
    elif original.weights and not original.weights.settings:
        original.notes.append(
            "The weights do not tell their process or sizes: taking the preset's. Else give --config."
        )
    settings |= {ours: given[theirs] for theirs, ours in _RENAMED.items() if theirs in given}
    for key in ("model.multiplier", "model.apply_attn"):
        if key in settings and not isinstance(settings[key], list):
            settings[key] = [settings[key]]
    if "--seed" in given:
        settings["data.synthetic.seed"] = given["--seed"]
    _translate_process(original, given, settings)
    if "dataset" in given:
        _translate_data(original, given, settings)
    _translate_trainer(original, given, settings)
    original.drop("the data decide them", "model.in_dim", "model.out_dim", "model.*_channels", "diffusion.signal_stat")
    original.drop("its training never reads them", "seed", "diffusion.time_diff", "--beta-start", "--beta-end")
    original.drop("--out is the run's name and place", "exp_name", "--*-dir", "--chkpt-path", "--resume", "--no-log")
    original.drop(
        "`run` and `submit` choose the machine", "--distributed-mode", "--num-gpus", "--device", "--mem-limit"
    )
    original.drop("they change no result", "--dry-run", "--verbose", "--no-check", "--ndocs")
    return settings


def _given(original: Original) -> dict[str, Any]:
    """Collect the values by the original's keys.

    As in the original, the file wins over a flag, and a flag over its default.
    """
    given = original.rename({name: name for name in (*_RENAMED, *_FLAGS, *_OTHERS)})
    for key, (flag, default) in _FLAGS.items():
        value = original.take(flag)
        if value is not None and key in given:
            original.dropped[flag] = "the config file beats a flag"
        elif value is not None or (original.has_config and key not in given):
            given[key] = default if value is None else value
    return given


def _translate_process(original: Original, given: Mapping[str, Any], settings: dict[str, Any]) -> None:
    for key in ("diffusion.type", "diffusion.lbd", "diffusion.timesteps", "diffusion.decay_schedule"):
        if isinstance(given.get(key), list):
            raise UserError(f"{key} is a list, as for the original's sweep script. Import one value at a time.")
    kind = str(settings.get("diffusion.type", "ordinal_jump"))
    if "diffusion.type" in settings:
        settings["diffusion.type"] = kind = _ALIASES.get(kind, kind)
    if original.has_config and kind.endswith("jump"):
        settings["diffusion.loss_type"] = settings["diffusion.loss_type"] or "kl_simple"
    quantity = str(settings.get("diffusion.decay_schedule", "beta")).partition("_")[0]
    if "diffusion.start" in given and "diffusion.end" in given:
        quantity = "logsnr" if quantity == "alpha" and not kind.endswith("jump") else quantity
        settings |= {f"diffusion.{quantity}_{end}": given[f"diffusion.{end}"] for end in ("start", "end")}
    if not kind.endswith("jump") and quantity == "beta" and settings.get("diffusion.beta_end") == "auto":
        # The original took logsnr_end for ln(alpha), and so ended at about twice that.
        log_alpha = min(_number(settings, "diffusion.logsnr_end", -10), -1e-3)
        settings["diffusion.logsnr_end"] = end = 2 * log_alpha - math.log(-math.expm1(2 * log_alpha))
        original.notes.append(
            f"diffusion.logsnr_end is {end:.4g}, where the original's Gaussian schedule really ended."
        )
    settings |= {key: None for key, value in settings.items() if key.startswith("diffusion.") and value == "auto"}
    for key, ours in (("diffusion.clip_range", "diffusion.clip"), ("diffusion.input_clip", "diffusion.input")):
        if key in given:
            settings[f"{ours}_min"], settings[f"{ours}_max"] = _pair(key, given[key]) or (None, None)
    if "diffusion.normalize" in given:
        settings["diffusion.normalize"] = _pair("diffusion.normalize", given["diffusion.normalize"])


def _translate_data(original: Original, given: Mapping[str, Any], settings: dict[str, Any]) -> None:
    name = str(given["dataset"])
    if name not in (known := [*_SETS, *BUILTINS[1:]]):
        raise unknown("dataset", name, known)
    for key in ("dataset_configs.subset", "dataset_configs.split"):
        if given.get(key, "all") != "all":
            original.notes.append(f"{key} is not applied: point data.path at just the files of that part.")
    settings |= {"data.name": name if name in _SETS else None, "data.builtin": None if name in _SETS else name}
    settings.setdefault("data.binary", name in ("ml_1m", "ml_10m"))
    settings.setdefault("data.hflip", None)
    settings["train.channels_last"] = name in PUBLISHED_IMAGES
    if settings.get("data.out_type") == "smooth_0-1":
        settings["data.out_type"] = "0-1"
    elif name in PUBLISHED_IMAGES:
        settings["data.smooth.bandwidth"] = 0
    if settings.get("data.smooth.clip_range", []) in _NULLS:
        settings["data.smooth.clip_range"] = []
    if name in ("cifar10", "celeba") and "dataset_configs.hflip" not in given:
        original.notes.append("Images are mirrored at random. The original lost that to any dataset_configs.")
    if name in _SETS and given.get("--root"):
        settings["data.path"] = f"{str(given['--root']).rstrip('/')}/{_SETS[name][0]}"
    elif name in _SETS:
        original.notes.append(f"To train, add data.path=PATH; the original has these data in ROOT/{_SETS[name][0]}.")


def _translate_trainer(original: Original, given: Mapping[str, Any], settings: dict[str, Any]) -> None:
    name = str(given.get("dataset"))
    batch = max(1, int(_number(given, "trainer.batch_size", 128)))
    if given.keys() & {"trainer.batch_size", "trainer.num_accum"}:
        share = max(1, batch // max(1, int(_number(given, "trainer.num_accum", 1))))
        settings["train.micro_batch"] = min(share, 64) if name in PUBLISHED_IMAGES else share
    if "trainer.use_ema" in given:
        is_used = str(given["trainer.use_ema"]).lower() in ("true", "1")
        settings["ema.decay"] = given.get("trainer.ema_decay", 0.9999) if is_used else None
    elif "trainer.ema_decay" in given:
        settings["ema.decay"] = given["trainer.ema_decay"]
    size = _SETS[name][1] if name in _SETS else int(_number(given, "dataset_configs.size", 100_000))
    for theirs, ours in (("trainer.eval_intv", "preview.every_steps"), ("trainer.chkpt_intv", "checkpoint.keep_every")):
        if theirs in given:
            settings[ours] = int(_number(given, theirs, 0)) * max(1, size // batch)
    if "trainer.eval_num_samples" in given:
        count = int(_number(given, "trainer.eval_num_samples", 0))
        settings["preview.count"] = min(count, 64) if name in PUBLISHED_IMAGES else count
        settings["sample.batch"] = int(_number(given, "trainer.eval_batch_size", 0)) or settings["preview.count"]
        if original.has_config and name not in PUBLISHED_IMAGES:
            settings |= {"eval.count": count, "eval.batch": batch}


def _pair(key: str, value: Any) -> list[Any]:
    if value in _NULLS:
        return []
    items = value if isinstance(value, list) else str(value).strip("[]()").split(",")
    if len(items) != 2:
        raise UserError(f"{key} must be two numbers, or null. Correct it.")
    return [None if str(item).strip() in _NULLS else item for item in items]


def _number(values: Mapping[str, Any], key: str, default: float) -> float:
    try:
        if math.isfinite(number := float(values.get(key, default))):
            return number
    except (TypeError, ValueError):
        pass
    raise UserError(f"{key} must be a number, not {str(values[key])[:40]!r}. Correct it.")
