"""How much signal each step keeps.

This uses plain floats, so the client can check a schedule without NumPy or torch.
"""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.diffusion_config import DiffusionConfig

HIGHEST_END = 1.0
"""The highest final log-SNR that is accepted. Sampling starts from no signal, so training must get close to that."""

_ROUNDING = 1e-9
_LOGSNR = ("logsnr_linear", "logsnr_cosine", "logsnr_cosine2")
_ALPHA_SHAPES = ("linear", "quad", "cosine", "cosine2", "sigmoid")
_BETA = tuple(
    f"beta_{shape}" for shape in (*_ALPHA_SHAPES, "linear2", "const", "warmup10", "warmup50", "jsd", "invcdf_uniform")
)
# The valid schedules, keyed by (whether the process jumps, whether time is continuous).
NAMES = {
    (True, False): (*_BETA, *(f"alpha_{shape}" for shape in _ALPHA_SHAPES), "alpha_cosine_improved", *_LOGSNR),
    (False, False): (*_BETA, "alpha_cosine_improved", *_LOGSNR),
    (True, True): ("beta_linear", "alpha_cosine", "alpha_cosine2", "alpha_cosine_improved", *_LOGSNR[1:]),
    (False, True): ("alpha_cosine", "alpha_cosine_improved", *_LOGSNR[1:]),
}


@dataclasses.dataclass(frozen=True)
class Solved:
    """The schedule's parameters that depend on the data.

    Weights are valid only with the values they were trained with.
    """

    signal_stat: float
    lbd: float
    end: float


def quantity_of(settings: DiffusionConfig) -> str:
    """Return `beta`, `alpha` or `logsnr`: the prefix of the `_start` and `_end` settings that the schedule reads."""
    quantity = settings.decay_schedule.partition("_")[0]
    return "logsnr" if quantity == "alpha" and not settings.is_jump else quantity


def solve(settings: DiffusionConfig, signal_stat: float) -> Solved:
    lbd = settings.lbd or math.exp(settings.logsnr_start) / signal_stat
    quantity = quantity_of(settings)
    end = getattr(settings, f"{quantity}_end")
    if end is None:
        last = settings.logsnr_end
        log_alpha = last - math.log(lbd * signal_stat) if settings.is_jump else math.log(_sigmoid(last)) / 2
        end = math.exp(log_alpha) if quantity == "alpha" else _beta_end(settings, log_alpha)
    return Solved(signal_stat, lbd, end)


def _beta_end(settings: DiffusionConfig, log_alpha: float) -> float:
    """Find by bisection the last beta of a linear schedule that ends at this alpha.

    The sum of log(1 - beta) over the steps is approximated by its integral.
    """
    steps, a = settings.timesteps, 1 - settings.beta_start

    def reached(end: float) -> float:
        b = 1 - end
        return steps / 2 * ((b * math.log(b) - a * math.log(a)) / (b - a) - 1)

    low, high = settings.beta_start + _ROUNDING, 1 - _ROUNDING
    if not reached(high) < log_alpha < reached(low):
        fix = "Raise it or diffusion.timesteps" if log_alpha <= reached(high) else "Lower it or diffusion.beta_start"
        raise UserError(f"No beta_end reaches diffusion.logsnr_end={settings.logsnr_end:g} in {steps} steps. {fix}.")
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if reached(middle) > log_alpha else (low, middle)
    return low


class Schedule:
    def __init__(self, settings: DiffusionConfig, solved: Solved) -> None:
        self.settings, self.solved = settings, solved
        self._quantity, _, self._shape = settings.decay_schedule.partition("_")
        self._start: float = getattr(settings, f"{quantity_of(settings)}_start")
        steps = settings.timesteps
        if not settings.continuous:
            alphas = [1.0, *self._discrete()]
        elif settings.is_jump:
            alphas = [1.0, *(self.curve((index + 1) / steps) for index in range(steps))]
        else:
            alphas = [math.sqrt(_sigmoid(self.curve(index / steps))) for index in range(steps + 1)]
        self.alphas = alphas
        """The share of signal before the first step, and then at each."""

    def curve(self, t: Any, maths: ModuleType = math) -> Any:
        """At a continuous time: alpha for jumps, log-SNR for Gaussian noise. For a tensor `t`, `maths` is torch."""
        s, e, shape = self._start, self.solved.end, self._shape
        if self._quantity == "logsnr":
            logsnr = _cosine(shape, s, e, t, maths)
            return maths.exp(logsnr) / self._peak if self.settings.is_jump else logsnr
        if not self.settings.is_jump:
            return 2 * maths.log(maths.tan(_between(math.atan(math.exp(s / 2)), math.atan(math.exp(e / 2)), t)))
        if self._quantity == "beta":
            a, k = 1 - s, s - e
            w = a + k * t
            return maths.exp(self.settings.timesteps / (2 * k) * (w * maths.log(w) - a * math.log(a) - k * t))
        if shape == "cosine":
            return maths.cos(_between(math.acos(s), math.acos(e), t))
        if shape == "cosine2":
            return (1 + maths.cos(_between(math.acos(2 * s - 1), math.acos(2 * e - 1), t))) / 2
        return _improved_cosine(t, maths)

    @property
    def last_logsnr(self) -> float:
        alpha = self.alphas[-1]
        snr = self._peak * alpha if self.settings.is_jump else alpha**2 / max(1 - alpha**2, 1e-300)
        return math.log(snr) if snr > 0 else -math.inf

    @property
    def _peak(self) -> float:
        return self.solved.lbd * self.solved.signal_stat

    def _discrete(self) -> list[float]:
        steps = self.settings.timesteps
        values = [_shaped(self._shape, self._start, self.solved.end, index, steps) for index in range(steps)]
        if self._quantity == "logsnr":
            jumps = self.settings.is_jump
            return [math.exp(value) / self._peak if jumps else math.sqrt(_sigmoid(value)) for value in values]
        is_capped = self._shape in ("cosine_improved", "invcdf_uniform")
        if self._quantity == "alpha":
            if not is_capped:
                return values
            values = [1 - (alpha / before) ** 2 for before, alpha in itertools.pairwise([1.0, *values])]
        kept = (1 - min(beta, 0.999 if is_capped else 1.0) for beta in values)
        return [math.sqrt(product) for product in itertools.accumulate(kept, operator.mul)]


def checked_schedule(settings: DiffusionConfig, signal_stat: float) -> Schedule:
    """Solve a schedule for data of this mean, or raise `UserError` if it cannot work."""
    name, known = settings.decay_schedule, NAMES[settings.is_jump, settings.continuous]
    if name not in known:
        raise UserError(
            f"diffusion.decay_schedule={name[:80]} does not work for {settings.type} in "
            f"{'continuous' if settings.continuous else 'discrete'} time.\nChoose from: {', '.join(known)}."
        )
    quantity = quantity_of(settings)
    ends = f"diffusion.{quantity}_start and diffusion.{quantity}_end"
    try:
        schedule = Schedule(settings, solve(settings, signal_stat))
    except (ArithmeticError, ValueError):
        raise UserError(f"The schedule {name} is not defined between its ends. Correct {ends}.") from None
    alphas = schedule.alphas
    if max(alphas) > 1 + _ROUNDING:
        raise UserError(f"The schedule {name} keeps more than the whole signal. Raise diffusion.lbd, or lower {ends}.")
    if not all(alpha <= before + _ROUNDING for before, alpha in itertools.pairwise(alphas)):
        raise UserError(f"The signal rises along the schedule {name}, and must fall. Correct {ends}.")
    if not settings.is_jump and alphas[1] >= 1:
        raise UserError(f"The first step of the schedule {name} adds no noise. Correct diffusion.{quantity}_start.")
    divides = settings.pred_type.startswith("eps") or (settings.is_jump and settings.z_rescale)
    if alphas[-1 if divides else -2] < 1e-30:
        raise UserError(f"The schedule {name} reaches no signal at all, by which a step divides. Choose another.")
    if schedule.last_logsnr > HIGHEST_END:
        raise UserError(
            f"The schedule {name} ends at a log-SNR of {schedule.last_logsnr:+.1f}, but sampling starts from no "
            f"signal. Raise diffusion.timesteps, or choose a schedule and an end that get below {HIGHEST_END:+g}."
        )
    return schedule


def check_for_some_data(settings: DiffusionConfig) -> None:
    """Refuse a schedule that fails for every plausible mean. This runs before the data's real mean is known."""
    for exponent in sorted(range(-9, 10), key=abs):
        with contextlib.suppress(UserError):
            checked_schedule(settings, 10.0**exponent)
            return
    # Every mean failed, so raise the error for a mean of 1.
    checked_schedule(settings, 1.0)


def _shaped(shape: str, s: float, e: float, index: int, steps: int) -> float:
    u, left = index / (steps - 1), steps - index

    def linear_in(forth: Callable[[float], float]) -> float:
        return float(_between(forth(s), forth(e), u))

    match shape:
        case "linear":
            return linear_in(float)
        case "quad":
            return linear_in(math.sqrt) ** 2
        case "linear2":
            return 1 - linear_in(lambda value: math.sqrt(1 - value)) ** 2
        case "sigmoid":
            return _sigmoid(linear_in(lambda value: math.log(value / (1 - value))))
        case "const":
            return s
        case "warmup10" | "warmup50":
            rising = steps * int(shape[-2:]) // 100
            return _between(s, e, index / max(rising - 1, 1)) if index < rising else e
        case "jsd":
            return 1 / left
        case "invcdf_uniform":
            return (2 * left - 1) / left**2
        case "cosine_improved":
            return float(_improved_cosine((index + 1) / steps, math) / _improved_cosine(0.0, math))
    return float(_cosine(shape, s, e, u, math))


def _cosine(shape: str, s: float, e: float, u: Any, maths: ModuleType) -> Any:
    return e + (s - e) * (maths.cos(math.pi * u / 2) if shape == "cosine" else (1 + maths.cos(math.pi * u)) / 2)


def _improved_cosine(t: Any, maths: ModuleType) -> Any:
    return maths.cos(math.pi / 2 * (t + 0.008) / 1.008)


def _between(first: float, last: float, share: float) -> float:
    return first + (last - first) * share


def _sigmoid(value: float) -> float:
    return 1 / (1 + math.exp(-value))
