"""Langevin and Hamiltonian moves at one level of noise, with or without the Metropolis test, on a batch of chains."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from genk8s_trainers.families.ebm.composition import Point
from genk8s_trainers.families.ebm.sample_config import EbmSampleConfig
from genk8s_trainers.families.ebm.schedule import Level

Target = Callable[[Tensor, Level], Point]
ADJUSTED = ("mala", "hmc")

_TUNING_GAIN = 0.3
"""This gain corrects a step size that is 100 times too small within 40 moves."""


class Acceptance(NamedTuple):
    t: int
    step_size: Tensor
    """The step size of the last move at this level."""
    rate: Tensor


class Chains:
    def __init__(self, target: Target, sampler: str, settings: EbmSampleConfig) -> None:
        self.acceptance: list[Acceptance] = []
        self._target, self._settings = target, settings
        self._is_adjusted, self._is_langevin = sampler in ADJUSTED, sampler in ("ula", "mala")
        langevin, hamiltonian = ((20, 0.035), (10, 0.1)) if settings.scale_by_beta else ((10, 0.001), (10, 0.03))
        moves, step = langevin if self._is_langevin else hamiltonian
        self._moves, self._step = settings.moves or moves, settings.step_size or step
        self._tuning: Tensor | None = None
        self._momentum: Tensor | None = None
        """The momentum is stored divided by sqrt(mass), so that it is standard normal at every level."""

    def run(self, point: Point, level: Level) -> Point:
        """Run this level's moves. `point` and the result are both evaluated at it, so neither is evaluated twice."""
        settings, rates = self._settings, []
        scale = level.beta if settings.scale_by_beta else 1.0
        tuning = point.x.new_ones(()) if self._tuning is None else self._tuning
        if not settings.mcmc_only:
            self._momentum = None
        for _ in range(self._moves):
            step = tuning * (self._step * scale)
            if self._is_langevin:
                proposal, correction = self._langevin(point, level, step)
            else:
                proposal, correction, refreshed = self._hamiltonian(point, level, step / (settings.mass_sqrt * scale))
            if not self._is_adjusted:
                point = proposal
                continue
            assert point.energy is not None and proposal.energy is not None
            log_ratio = (point.energy - proposal.energy) / level.sigma + correction
            chance = log_ratio.clamp(max=0).exp().nan_to_num(0).float()
            is_taken = torch.rand_like(chance) < chance
            point = Point(
                _where(is_taken, proposal.x, point.x),
                _where(is_taken, proposal.eps, point.eps),
                _where(is_taken, proposal.energy, point.energy),
            )
            if self._momentum is not None:
                # A rejection must negate the momentum, or partial refreshment would not preserve the target.
                self._momentum = _where(is_taken, self._momentum, -refreshed)
            rates.append(is_taken.float().mean())
            if settings.target_acceptance:
                tuning = tuning * torch.exp(_TUNING_GAIN * (chance.mean() - settings.target_acceptance))
        self._tuning = tuning
        if rates:
            self.acceptance.append(Acceptance(level.t, step, torch.stack(rates).mean()))
        return point

    def _langevin(self, point: Point, level: Level, step: Tensor) -> tuple[Point, Tensor]:
        """Return the proposal x', and the Hastings correction log q(x | x') - log q(x' | x)."""
        noise, spread = torch.randn_like(point.x), (2 * step).sqrt()
        proposal = self._target(point.x - step / level.sigma * point.eps + spread * noise, level)
        # This is the noise that would lead back to x. It avoids x' - x, which loses precision at a small step.
        back = step / (level.sigma * spread) * (point.eps + proposal.eps) - noise
        return proposal, _half_square(noise) - _half_square(back)

    def _hamiltonian(self, point: Point, level: Level, step: Tensor) -> tuple[Point, Tensor, Tensor]:
        """Return the leapfrog proposal, the drop in kinetic energy, and the momentum at the start."""
        damping = self._settings.damping
        kept = torch.randn_like(point.x) if self._momentum is None else self._momentum
        momentum = refreshed = damping * kept + math.sqrt(1 - damping**2) * torch.randn_like(kept)
        kick = step / (2 * level.sigma)
        for _ in range(self._settings.leapfrog):
            momentum = momentum - kick * point.eps
            point = self._target(point.x + step * momentum, level)
            momentum = momentum - kick * point.eps
        self._momentum = momentum
        return point, _half_square(refreshed) - _half_square(momentum), refreshed


def _half_square(values: Tensor) -> Tensor:
    return values.square().flatten(1).sum(1, dtype=torch.float64) / 2


def _where(is_taken: Tensor, taken: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(is_taken.view(-1, *[1] * (taken.ndim - 1)), taken, otherwise)
