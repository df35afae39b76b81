"""ODE solvers that follow the flow from its start to the clean image, in fixed or adaptive steps."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr.config import FlowConfig, FlowSrSampleConfig

Field = Callable[[Tensor, Tensor, Tensor | slice], Tensor]
"""The velocity of some of a batch's images, given their states, their times and their places in the batch."""

MOST_ATTEMPTS = 1000
_LOOK_AHEAD = {"heun": 1.0, "midpoint": 1 / 2, "ralston": 2 / 3}
# The tableau of Dormand and Prince (1980). The last stage lies at the step's end, so the next step reuses its slope.
_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0, 1.0)
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (-71 / 57600, 0.0, 71 / 16695, -71 / 1920, 17253 / 339200, -22 / 525, 1 / 40)


def solve(
    field: Field, start: Tensor, sample: FlowSrSampleConfig, flow: FlowConfig, draw: Callable[[int], Tensor]
) -> Tensor:
    """`draw` gives the noise of a step, for a sampler that adds some."""
    name = sample.use_ode_sampler
    if flow.distilled or name == "one_step":
        return start + (flow.T - flow.eps) * _at(field, start, sample.one_step_t if flow.distilled else flow.eps)
    if name == "euler":
        return euler(field, start, flow.eps, flow.T, sample.sample_N, sample.noise_var, draw)
    if name == "rk45":
        return rk45(field, start, flow.eps, flow.T, sample.ode_tol)
    first, last = flow.eps**sample.rho, flow.T**sample.rho
    times = [(first + (last - first) * i / sample.sample_N) ** (1 / sample.rho) for i in range(sample.sample_N + 1)]
    return _second_order(field, start, times, _LOOK_AHEAD.get(name, sample.rk2_r))


def _at(field: Field, x: Tensor, time: float) -> Tensor:
    return field(x, x.new_full((len(x),), time), slice(None))


def euler(
    field: Field, x: Tensor, first: float, last: float, steps: int, noise: float, draw: Callable[[int], Tensor]
) -> Tensor:
    """Take Euler steps, backwards if `last` is before `first`.

    As in the original, their sizes sum to 1 whatever the span.
    """
    for step in range(steps):
        time = first + (last - first) * step / steps
        velocity = _at(field, x, time)
        if noise:
            velocity = velocity + noise**2 * (velocity - x / time)
            x = x + noise * math.sqrt(2 * (1 - time) / (time * steps)) * draw(step)
        x = x + velocity / math.copysign(steps, last - first)
    return x


def _second_order(field: Field, x: Tensor, times: list[float], look_ahead: float) -> Tensor:
    for number, (time, then) in enumerate(itertools.pairwise(times), 2):
        step, slope = then - time, _at(field, x, time)
        if number < len(times):
            ahead = _at(field, x + look_ahead * step * slope, time + look_ahead * step)
            slope = slope + (ahead - slope) / (2 * look_ahead)
        x = x + step * slope
    return x


def rk45(field: Field, start: Tensor, first: float, last: float, tolerance: float) -> Tensor:
    """SciPy's RK45, but with a separate time and step size for each image, so that no result depends on its batch."""

    def slope_at(x: Tensor, times: Tensor, places: Tensor) -> Tensor:
        return field(x.view(-1, *start.shape[1:]).float(), times[:, 0].float(), places).flatten(1).double()

    x, places = start.flatten(1).double(), torch.arange(len(start), device=start.device)
    result, time = torch.empty_like(x), torch.full_like(x[:, :1], first)
    slope, scale = slope_at(x, time, places), tolerance * (1 + x.abs())
    size, speed = _rms(x / scale), _rms(slope / scale)
    trial = torch.where(size.minimum(speed) < 1e-5, 1e-6, 0.01 * size / speed).clamp(max=last - first)
    bend = _rms((slope_at(x + trial * slope, time + trial, places) - slope) / scale) / trial
    step = (100 * trial).minimum((0.01 / speed.maximum(bend)) ** 0.2)
    most_growth = torch.full_like(time, 10)

    for _ in range(MOST_ATTEMPTS):
        then = (time + step).clamp(max=last)
        step, slopes = then - time, [slope]
        for node, stage in zip(_NODES, _STAGES, strict=True):
            ahead = x + step * _combined(stage, slopes)
            slopes.append(slope_at(ahead, time + node * step, places))
        error = _rms(step * _combined(_ERROR, slopes) / (tolerance * (1 + x.abs().maximum(ahead.abs()))))
        # An image with values that are not finite stops here and is returned as NaN, which the caller reports.
        is_broken = ~error.isfinite()
        is_good = (error < 1) | is_broken
        x, slope, time = ahead.where(is_good, x), slopes[-1].where(is_good, slope), then.where(is_good, time)
        step = step * (0.9 * error**-0.2).clamp(min=0.2).minimum(most_growth)
        most_growth = torch.where(is_good, 10, torch.ones_like(time))

        result[places] = x.masked_fill(is_broken, torch.nan)
        (left,) = ((time < last) & ~is_broken)[:, 0].nonzero(as_tuple=True)
        if not len(left):
            return result.view(start.shape).float()
        x, slope, time, step, most_growth, places = (t[left] for t in (x, slope, time, step, most_growth, places))
    raise UserError(f"rk45 has not ended after {MOST_ATTEMPTS} steps. Raise sample.ode_tol, or choose another sampler.")


def _combined(weights: tuple[float, ...], slopes: list[Tensor]) -> Tensor:
    total = torch.zeros_like(slopes[0])
    for weight, slope in zip(weights, slopes, strict=True):
        total.add_(slope, alpha=weight)
    return total


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(1, keepdim=True).sqrt()
