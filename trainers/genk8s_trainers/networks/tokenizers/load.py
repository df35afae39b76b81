"""A trained tokenizer from its weights. The tensors tell its kind and size, so no setting can contradict them."""

import logging
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from genk8s_trainers.checkpoints.load import check_shapes
from genk8s_trainers.errors import UserError
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.tokenizers.base import Tokenizer
from genk8s_trainers.networks.tokenizers.llamagen import (
    FIRST_CONVOLUTION,
    LlamaGenTokenizer,
    llamagen_sizes,
    tokenizer_tensors,
)
from genk8s_trainers.networks.tokenizers.maskgit import MaskGitTokenizer, maskgit_sizes
from genk8s_trainers.networks.tokenizers.patches import PatchTokenizer

log = logging.getLogger(__name__)

_PREFIX = "tokenizer."
_L2_NORM = "tokenizer_l2_norm"


def frozen_tokenizer(weights: Weights, l2_norm: bool = True) -> Tokenizer:
    """Build a frozen tokenizer from its weights.

    LlamaGen's tensors do not reveal `l2_norm`. Our own runs and exports record it, and otherwise the argument is used.
    """
    if carried := carried_tokenizer(weights.derived):
        return carried
    # RandAR and LlamaGen make their codes with a checkpoint's trained weights, even if it also has averaged ones.
    weights = weights.around(FIRST_CONVOLUTION, "patches")
    for note in weights.notes:
        log.info("%s", note)
    tensors = tokenizer_tensors(weights.tensors)
    try:
        with torch.device("meta"):
            tokenizer = _empty(weights, bool(weights.settings.get("model.codebook_l2_norm", l2_norm)))
    except (ValueError, IndexError):
        raise UserError(f"{weights.source} has widths or levels that no tokenizer has. Check the file.") from None
    wanted = tokenizer.state_dict()
    check_shapes({name: tuple(tensor.shape) for name, tensor in tensors.items()}, wanted, weights.source)
    tokenizer.load_state_dict({name: tensor.to(wanted[name].dtype) for name, tensor in tensors.items()}, assign=True)
    return tokenizer.eval().requires_grad_(False)


def _empty(weights: Weights, l2_norm: bool) -> Tokenizer:
    if "patches" in weights.tensors:
        return PatchTokenizer(*weights.shape("patches", 4)[:2])
    if weights.count("encoder.conv_blocks"):
        return LlamaGenTokenizer(**llamagen_sizes(weights), codebook_l2_norm=l2_norm)
    if weights.count("encoder.down"):
        return MaskGitTokenizer(**maskgit_sizes(weights))
    raise UserError(
        f"{weights.source} is not a LlamaGen or MaskGIT tokenizer. {weights.contents()}\nGive one, or a `vq` run."
    )


def as_derived(tokenizer: Tokenizer) -> dict[str, Tensor]:
    """The form in which a run's checkpoints carry a tokenizer."""
    tensors = {_PREFIX + name: tensor.cpu() for name, tensor in tokenizer.state_dict().items()}
    return tensors | {_L2_NORM: torch.tensor(getattr(tokenizer, "l2_norm", False))}


def carried_tokenizer(derived: Mapping[str, Tensor]) -> Tokenizer | None:
    tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in derived.items() if name.startswith(_PREFIX)}
    return frozen_tokenizer(Weights(tensors), bool(derived[_L2_NORM])) if tensors else None


def digest_of(tokenizer: Tokenizer) -> str:
    """Hash a tokenizer's weights.

    Two tokenizers with the same hash give the same codes, whatever files they came from.
    """
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(as_derived(tokenizer).items()):
        digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
