"""Schedules of the learning rate and of regular chores, as pure functions of the step."""

import math

from genk8s_trainers.config.schema import ScheduleConfig

_POLYNOMIAL_END = 1e-7


def lr_factor(schedule: ScheduleConfig, step: float, total_steps: int, peak_lr: float) -> float:
    """The share of the peak rate that update number `step`, counted from 0, uses."""
    return _shape(schedule, step, total_steps, peak_lr) * math.prod(0.1 for drop in schedule.drop_at if step >= drop)


def _shape(schedule: ScheduleConfig, step: float, total_steps: int, peak_lr: float) -> float:
    if schedule.name == "constant":
        return 1.0
    rise = (step + schedule.first_update) / schedule.warmup_steps if step < schedule.warmup_steps else 1.0
    if schedule.name == "inverse_sqrt":
        return rise / math.sqrt(max(1, step / (schedule.decay_after or schedule.warmup_steps or 1)))
    if step < schedule.warmup_steps:
        return rise
    done = (step - schedule.warmup_steps) / max(1, total_steps - schedule.warmup_steps)
    match schedule.name:
        case "cosine":
            wave = (1 + math.cos(2 * math.pi * schedule.cycles * done)) / 2
            return schedule.min_ratio + (1 - schedule.min_ratio) * wave
        case "cosine_with_restarts":
            return (1 + math.cos(math.pi * (schedule.cycles * done % 1))) / 2 if done < 1 else 0.0
        case "linear":
            return max(0.0, 1 - done)
        case "polynomial":
            end = _POLYNOMIAL_END / peak_lr if peak_lr else 0.0
            return end + (1 - end) * max(0.0, 1 - done)
    return 1.0


def is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
