"""The times at which the flow is trained, their weights, and the error at each."""

import torch
from torch import Tensor

from genk8s_trainers.families.flowsr.config import FlowConfig

_USUAL_KAPPA = 0.03


def times_of(draws: Tensor, flow: FlowConfig) -> Tensor:
    """Map each uniform draw to a training time, as `flow_t_schedule` says."""
    name = flow.flow_t_schedule
    if "." in name:
        return torch.full_like(draws, float(name))
    if name == "uniform":
        shares = draws
    elif name == "t0t1":
        shares = (2 * draws).floor()
    elif name in ("t0", "t1"):
        shares = torch.full_like(draws, name == "t1")
    else:
        shares = (int(name) * draws).floor() / int(name)
    return flow.eps + (flow.T - flow.eps) * shares


def weights_of(times: Tensor, schedule: str, flow: FlowConfig) -> Tensor:
    snr = (times / (flow.T - times + flow.eps)).square()
    if schedule in ("uniform", "1mt"):
        return torch.ones_like(times) if schedule == "uniform" else (1 - times).square()
    by_snr = {"snr": snr, "snr_inv": 1 / snr, "snr+1": snr + 1, "karras": snr + 4, "truncated-snr": snr.clamp(min=1)}
    return by_snr[schedule]


def pixel_errors(differences: Tensor, kind: str) -> Tensor:
    """Return the error of each value, as [batch, values]."""
    differences = differences.flatten(1)
    if kind == "l1":
        return differences.abs()
    if kind == "l2":
        return differences.square()
    kappa = _USUAL_KAPPA if kind == "pseudo_huber" else float(kind.removeprefix("pseudo_huber_"))
    return (differences.square() + kappa**2).sqrt() - kappa
