"""Translate the original's YAML, training flags and tensor shapes to our settings."""

from typing import Any

from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.config import PUBLISHED_VOCABULARIES, ModelConfig
from genk8s_trainers.interop.upstream import Original
from genk8s_trainers.interop.weights import Weights

_HEAD_WIDTH = 64
_EMBEDDINGS = "tok_embeddings.weight"
_RENAMED = {
    **{f"ar_model.params.{key}": f"model.{key}" for key in settings_of(ModelConfig)},
    "tokenizer.params.codebook_l2_norm": "tokenizer.codebook_l2_norm",
    "global_batch_size": "train.global_batch",
    "max_iters": "train.steps",
    "global_seed": "train.seed",
    "accelerator.mixed_precision": "train.precision",
    **{f"optimizer.{key}": f"optim.{key}" for key in ("lr", "weight_decay", "beta1", "beta2")},
    "optimizer.max_grad_norm": "optim.clip_norm",
    "optimizer.skip_grad_norm": "optim.spike_ratio",
    "optimizer.skip_grad_iter": "optim.spike_after",
    "lr_scheduler.type": "schedule.name",
    "lr_scheduler.warm_up_iters": "schedule.warmup_steps",
    "lr_scheduler.min_lr_ratio": "schedule.min_ratio",
    "lr_scheduler.num_cycles": "schedule.cycles",
    "--data-path": "data.path",
    "--vq-ckpt": "tokenizer.path",
    "--num-workers": "data.workers",
    "--log-every": "log.every_steps",
    "--visualize-every": "preview.every_steps",
    "--visualize-num": "preview.count",
    "--ckpt-every": "checkpoint.every_steps",
    "--keep-last-k": "checkpoint.keep_last",
    "--image-size": "data.image_size",
    "--wandb-entity": "track.wandb_entity",
}
_UNUSED = (
    *(f"ar_model.params.{key}" for key in ("zero_class_qk", "num_inference_steps", "max_batch_size", "max_seq_len")),
    *("dataset", "dataset.*", "exp_name", "ema", "ema_decay", "num_workers", "log_every", "ckpt_every"),
    *("visualize_every", "keep_last_k", "resume_from", "results_dir", "gpt_ckpt", "vq_ckpt", "wandb_*", "fid_*"),
    *("--gpt-ckpt", "--ema", "--no-compile", "--downsample-size", "--num-classes", "--max-iters", "--global-seed"),
    "--mixed-precision",
)
_ONLY = {"ar_model.params.model_type": "c2i", "ar_model.params.cls_token_num": "1", "--dataset": "latent"}


def original_settings(original: Original) -> dict[str, Any]:
    settings = original.rename(_RENAMED)
    if settings.get("train.precision") == "no":
        settings["train.precision"] = "fp32"
    for name, only in _ONLY.items():
        if (value := original.take(name, only)) != only:
            raise UserError(f"{name} is {str(value)[:80]!r}, but only {only} can be trained. Correct or remove it.")
    if original.take("tokenizer.target"):
        settings["tokenizer.name"] = "maskgit" if original.take("tokenizer.params.num_embeddings") else "llamagen"
    if settings.pop("model.grad_checkpointing", None):
        original.dropped["ar_model.params.grad_checkpointing"] = "train.micro_batch bounds the memory for less work"
    if "optim.spike_ratio" in settings:
        # The original tests a sum of norms after clipping, which no spike can raise.
        original.notes.append("optimizer.skip_grad_norm is taken as a multiple of recent norms, so it sees spikes.")
    original.drop("the original never reads them either", *_UNUSED)
    original.drop("they follow from the weights", "ar_model.target", "tokenizer.params.*")
    original.drop("train.micro_batch decides the accumulation", "accelerator.gradient_accumulation_steps")
    original.drop("--out is the run's name, place and backup", "--exp-name", "--results-dir", "--disk-location")
    original.drop("track.wandb=true and WANDB_MODE decide the tracking", "accelerator.log_with", "--wandb-offline")
    if original.weights and not original.has_config and not original.weights.settings:
        settings = _sizes_of(original.weights) | settings
        original.notes.append(
            f"The weights do not tell the heads or the grid: taking heads {_HEAD_WIDTH} wide and the preset's grid. "
            "Otherwise give --config, or model.n_head and model.block_size."
        )
    return settings


def _sizes_of(weights: Weights) -> dict[str, Any]:
    weights = weights.around(_EMBEDDINGS)
    vocab_size, dim = weights.shape(_EMBEDDINGS, 2)
    return {
        "model.dim": dim,
        "model.n_layer": weights.count("layers"),
        "model.n_head": max(1, dim // _HEAD_WIDTH),
        "model.vocab_size": vocab_size,
        "model.num_classes": weights.shape("cls_embedding.embedding_table.weight", 2)[0] - 1,
        "tokenizer.name": next((name for name, size in PUBLISHED_VOCABULARIES.items() if size == vocab_size), None),
    }
