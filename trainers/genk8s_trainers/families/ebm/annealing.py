"""Turn noise into samples, by reverse diffusion steps, by MCMC at each noise level, or by both."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from genk8s_trainers.families.ebm.composition import Point
from genk8s_trainers.families.ebm.mcmc import Acceptance, Chains, Target
from genk8s_trainers.families.ebm.sample_config import EbmSampleConfig
from genk8s_trainers.families.ebm.schedule import Level


def clean_guess(point: Point, level: Level, clip: bool) -> Tensor:
    clean = (point.x - level.sigma * point.eps) / math.sqrt(level.signal)
    return clean.clamp(-1, 1) if clip else clean


def reverse_step(point: Point, level: Level, noise: Tensor, settings: EbmSampleConfig) -> Tensor:
    """Take one DDPM or DDIM step to the next cleaner level."""
    clean = clean_guess(point, level, settings.clip)
    if settings.ddim_eta is not None:
        spread = settings.ddim_eta * math.sqrt(level.posterior_variance)
        eps = (point.x - math.sqrt(level.signal) * clean) / level.sigma
        kept = math.sqrt(max(1 - level.signal_before - spread**2, 0))
        return math.sqrt(level.signal_before) * clean + kept * eps + spread * noise
    of_clean, of_noisy = level.posterior_weights
    mean = of_clean * clean + of_noisy * point.x
    if point.variance is not None and settings.variance is None:
        least, most = math.log(level.least_variance), math.log(level.beta)
        return mean + torch.exp((least + (point.variance + 1) / 2 * (most - least)) / 2) * noise
    return mean + math.sqrt(level.posterior_variance if settings.variance == "fixed_small" else level.beta) * noise


def anneal(
    target: Target, x: Tensor, levels: Sequence[Level], sampler: str, settings: EbmSampleConfig
) -> tuple[Tensor, list[Acceptance]]:
    """Turn the standard normal `x` into samples. Also return MCMC's acceptance rate at each level."""
    chains, uses_mcmc = Chains(target, sampler, settings), sampler != "reverse"
    corrected = round(settings.mcmc_share * len(levels)) * uses_mcmc
    for done, level in enumerate(reversed(levels)):
        point = target(x, level)
        if uses_mcmc and settings.mcmc_only:
            x = chains.run(point, level).x
            continue
        # MCMC corrects the result of the previous reverse step. Its last evaluation is reused for the next step.
        if 0 < done <= corrected:
            point = chains.run(point, level)
        x = reverse_step(point, level, torch.zeros_like(x) if level is levels[0] else torch.randn_like(x), settings)
    return x, chains.acceptance
