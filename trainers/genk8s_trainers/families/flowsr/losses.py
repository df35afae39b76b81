"""The times at which the flow is trained, their weights, and the error at each; and the loss of a student."""

from collections.abc import Callable

import torch
from torch import Tensor

from genk8s_trainers.families.flowsr.config import DistillConfig, FlowConfig

_USUAL_KAPPA = 0.03
Velocity = Callable[[Tensor, Tensor], Tensor]
"""Of states and their times."""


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


def distillation_losses(
    student: Velocity, teacher: Velocity, start: Tensor, draws: Tensor, distill: DistillConfig, kind: str
) -> dict[str, Tensor]:
    """The student g implies the path x_t = start + t g(start, t), which must solve the teacher's equation."""
    times = distill.t_min + (distill.t_max - distill.t_min) * draws
    later, first = (times + distill.t_step).clamp(max=distill.t_max), torch.full_like(times, distill.t_min)
    now, then = times.view(-1, 1, 1, 1), later.view(-1, 1, 1, 1)
    mean_velocity = student(start, times)
    with torch.no_grad():
        x = start + now * mean_velocity
        slope = teacher(x, times)
        if distill.teacher_solver == "rk2":
            ahead = teacher(x + distill.rk2_r * (then - now) * slope, times.lerp(later, distill.rk2_r))
            slope = slope + (ahead - slope) / (2 * distill.rk2_r)
        target, first_slope = mean_velocity.lerp(slope, (then - now) / then), teacher(start, first)
    differences = {
        "distil_loss": (distill.lambda_distil, student(start, later) - target),
        "align_loss": (distill.lambda_align, (1 - now) * (mean_velocity - slope)),
        "boundary_loss": (distill.lambda_boundary, student(start, first) - first_slope),
    }
    terms = {name: weight * pixel_errors(each, kind).mean() for name, (weight, each) in differences.items()}
    return {"loss": torch.stack(list(terms.values())).sum(), **terms}
