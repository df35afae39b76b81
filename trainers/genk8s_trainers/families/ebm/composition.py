"""Compose several models, or several labels of one, into a single distribution at each noise level."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genk8s_trainers.families.ebm.model import Condition, Denoiser, with_small
from genk8s_trainers.families.ebm.sample_config import EbmSampleConfig
from genk8s_trainers.families.ebm.schedule import Level


class Term(NamedTuple):
    model: Denoiser
    condition: Condition


@dataclasses.dataclass
class Point:
    """A batch with the model's outputs for it. The log-density is -energy / sigma, and the score -eps / sigma."""

    x: Tensor
    eps: Tensor
    energy: Tensor | None = None
    variance: Tensor | None = None
    """With `learn_sigma`, the learned variance: -1 stands for the posterior's variance, and 1 for beta."""


class Composition:
    def __init__(self, terms: Sequence[Term], settings: EbmSampleConfig) -> None:
        """Work out each branch's weight. A branch is one model under one condition.

        A product or a negation is one weighted sum of the branches' energies. The notebook's mixture combines several
        such sums.
        """
        self.models = list(dict.fromkeys(term.model for term in terms))
        self.has_energy = all(model.has_energy for model in self.models)
        self._sharpness, self._is_mixture = settings.mixture_sharpness, settings.operation == "mixture"
        rows = [*terms, *(Term(model, None) for model in self.models)]

        def product(chosen: Sequence[int]) -> NDArray[np.float64]:
            weights, guided = np.zeros(len(rows)), set()
            for row in chosen:
                if isinstance(rows[row].condition, Tensor):
                    # Classifier-free guidance is E(none) + w sum_k (E(k) - E(none)), so each label subtracts w E(none).
                    unlabelled = len(terms) + self.models.index(rows[row].model)
                    weights[[row, unlabelled]] += settings.guidance, -settings.guidance
                    guided.add(unlabelled)
                else:
                    weights[row] += 1
            weights[list(guided)] += 1
            return weights

        every, against = range(len(terms)), settings.negation_weight
        if self._is_mixture:
            sums = np.stack([product([row]) for row in every])
        elif settings.operation == "negation":
            sums = ((1 + against) * product(every[:-1]) - against * product(every[-1:]))[None]
        else:
            sums = product(every)[None]
        self._parts: list[tuple[Denoiser, list[Condition], Tensor]] = []
        for model in self.models:
            if used := [number for number, row in enumerate(rows) if row.model is model and sums[:, number].any()]:
                weights = torch.from_numpy(sums[:, used]).to(model.tables.device)
                self._parts.append((model, [rows[number].condition for number in used], weights))

    def __call__(self, x: Tensor, level: Level, small: Tensor | None = None) -> Point:
        """Evaluate `x`, with one forward pass for each model and one backward pass for all the energies.

        Upsamplers also get the `small` images.
        """
        x = x.detach().requires_grad_()
        eps, variance, energies = torch.zeros_like(x), None, []
        for model, conditions, weights in self._parts:
            with torch.set_grad_enabled(model.has_energy):
                outputs = model.branches(x if small is None else with_small(x, small), level.t, conditions)
                if model.has_energy:
                    # Sum in float64: energies are in the thousands, and Metropolis needs differences below 1.
                    energies.append(weights @ model.energy_terms(x, outputs).flatten(2).sum(2, dtype=torch.float64))
                    continue
            noises, learned = outputs.float().tensor_split([x.shape[1]], dim=2)
            eps += (weights[0].float().view(-1, *[1] * x.ndim) * noises).sum(0)
            if variance is None and learned.numel():
                variance = learned[0]
        if not energies:
            return Point(x.detach(), eps, None, variance)
        with torch.enable_grad():
            energy = self._mixed(torch.stack(energies).sum(0))
            eps += torch.autograd.grad(energy.sum(), x)[0]
        return Point(x.detach(), eps, energy.detach() if self.has_energy else None, variance)

    def _mixed(self, energies: Tensor) -> Tensor:
        if not self._is_mixture:
            return energies[0]
        assert self._sharpness, "a mixture by shares draws each sample from one term"
        return -(-self._sharpness * energies).logsumexp(0)
