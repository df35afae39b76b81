"""Translate RandAR's YAML for the tokenizer, and LlamaGen's checkpoints, to our settings and tensors."""

from collections.abc import Mapping

from torch import Tensor

from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.families.vq.config import ModelConfig
from genk8s_trainers.interop.state_dicts import unwrapped
from genk8s_trainers.interop.upstream import Original
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.tokenizers.llamagen import USAGE_BUFFER, llamagen_sizes

_PLAIN_RECIPE = {"loss.lpips_weight": 0, "adversarial.enabled": False}


def original_settings(original: Original) -> dict[str, object]:
    """RandAR's YAML for training has the tokenizer under `tokenizer`, and that for extraction under `model`."""
    sizes = llamagen_sizes(original.weights) if original.weights else {}
    keys = {f"{top}.params.{key}": f"model.{key}" for top in ("tokenizer", "model") for key in settings_of(ModelConfig)}
    settings = {f"model.{key}": value for key, value in sizes.items()} | original.rename(keys)
    original.drop("usage is always measured", "*.params.codebook_show_usage")
    if original.take("ar_model.target") or original.take("model.target"):
        original.drop("they are not the tokenizer's", "[!-]*")
    if original.weights and (own := original.weights.settings):
        # One of our files that does not name a term must not get it from the main preset.
        settings |= {key: value for key, value in _PLAIN_RECIPE.items() if key not in own}
    return settings


def original_tensors(weights: Weights, averaged: bool) -> dict[str, Tensor]:
    tensors = {name: tensor for name, tensor in weights.network(averaged).items() if name != USAGE_BUFFER}
    if isinstance(critic := weights.content.get("discriminator"), Mapping):
        # Ours keeps no running statistics, and has no bias in its last layer.
        *kept, _ = (name for name in unwrapped(critic) if str(name).endswith(("weight", "bias")))
        tensors |= {f"discriminator.{name}": unwrapped(critic)[name] for name in kept}
    return tensors
