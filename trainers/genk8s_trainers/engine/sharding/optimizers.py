"""Finding out whether a task's optimiser gives the same result on some rows as on a whole tensor."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.errors import UserError

_ROWS, _CUT, _STEPS = 12, 5, 3


def fit_to_rows(optimizer: torch.optim.Optimizer, is_exact: bool) -> None:
    """Raise `UserError` unless the optimiser treats each number by itself, as Adam does and Muon does not."""
    for group in optimizer.param_groups:
        if is_exact and group.get("fused"):
            # A fused kernel rounds the last numbers of a tensor otherwise than the rest.
            group["fused"] = False
        if group["params"] and not _is_elementwise(optimizer, group):
            raise UserError(
                f"{type(optimizer).__name__} needs whole tensors, and with train.shard a process has only some rows.\n"
                "Use an optimiser that treats each number by itself, such as AdamW, or set train.shard=false."
            )


def _is_elementwise(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    like, generator = max(group["params"], key=lambda parameter: parameter.ndim), torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, _ROWS, *[6] * (like.ndim - 1), generator=generator).to(like.device)
    # The later rows are far larger, so that any statistic over a tensor differs between its parts.
    values[:, _CUT:] *= 30
    try:
        whole, *parts = (_trained(optimizer, group, each) for each in (values, values[:, :_CUT], values[:, _CUT:]))
        joined = [torch.cat(each) if each[0].ndim else each[0] for each in zip(*parts, strict=True)]
        torch.testing.assert_close(joined, whole, rtol=1e-4, atol=1e-7)
    except Exception:
        # One that needs a closure or sparse gradients fails in its own ways.
        return False
    return True


def _trained(optimizer: torch.optim.Optimizer, group: dict[str, Any], values: Tensor) -> list[Tensor]:
    """The change of the weights `values[0]`, and the state, after the other values as gradients."""
    parameter, twin = nn.Parameter(values[0].clone()), object.__new__(type(optimizer))
    options = {key: value for key, value in group.items() if key != "param_names"} | {"params": [parameter], "lr": 0.5}
    vars(twin).update(vars(optimizer), state=collections.defaultdict(dict), param_groups=[options])
    with torch.random.fork_rng([]):
        for gradient in values[1:]:
            parameter.grad = gradient.clone()
            twin.step()
    state = [value for value in twin.state[parameter].values() if isinstance(value, Tensor)]
    return [parameter.detach(), *state]
