"""The output layer and its cross-entropy in one, so that the logits of a whole batch never exist at once."""

from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = 2**25


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, so that its logits are neither kept nor computed again."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        total = features.new_zeros((), dtype=torch.float32)
        if differentiate:
            features_grad, weight_grad = torch.empty_like(features), torch.zeros_like(weight)
        rows = max(1, LOGITS_AT_ONCE // len(weight))
        for start in range(0, len(features), rows):
            chunk, wanted = features[start : start + rows], targets[start : start + rows, None]
            log_probs = (chunk @ weight.T).log_softmax(1, dtype=torch.float32)
            chosen = log_probs.gather(1, wanted)
            total = total - chosen.sum()
            if differentiate:
                # The division by the count waits until `backward`, because here it would underflow in fp16.
                errors = log_probs.exp_().scatter_(1, wanted, chosen.expm1())
                features_grad[start : start + rows] = errors @ weight
                weight_grad += errors.T @ chunk
        if differentiate:
            ctx.save_for_backward(features_grad, weight_grad)
        return total / len(features)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        features_grad, weight_grad = ctx.saved_tensors
        scale = upstream / len(features_grad)
        return features_grad * scale, weight_grad * scale, None, None


def linear_cross_entropy(features: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of `features @ weight.T`."""
    loss: Tensor = _LinearCrossEntropy.apply(
        features.flatten(0, -2), weight, targets.flatten(), torch.is_grad_enabled()
    )
    return loss
