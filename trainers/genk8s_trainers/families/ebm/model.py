"""A network as a predictor of noise, directly or as the gradient of an energy, and its training loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.ebm.config import EbmConfig
from genk8s_trainers.families.ebm.metadata import DataMetadata
from genk8s_trainers.families.ebm.networks import LabelledUNet, Mlp
from genk8s_trainers.families.ebm.schedule import levels_of
from genk8s_trainers.networks.pixels import as_images, as_pixels

Condition = Tensor | int | None
"""What selects a branch of a model: labels as [batch or 1, numbers], a 2D density's number, or no label."""
Network = Callable[[Tensor, bool], Tensor]
"""Maps a noisy batch to the output f. The flag says whether f will be differentiated twice."""

_BOUND_WEIGHT = 0.001


def shrunk(images: Tensor, factor: int) -> Tensor:
    """What an upsampler is trained on: a bicubic reduction, rounded as a file would hold it."""
    sides = [side // factor for side in images.shape[2:]]
    return as_images(as_pixels(F.interpolate(images, sides, mode="bicubic", antialias=True)))


def with_small(x: Tensor, small: Tensor) -> Tensor:
    """An upsampler's input."""
    return torch.cat([x, F.interpolate(small, x.shape[2:], mode="bilinear")], 1)


class Denoiser(nn.Module, ABC):
    network: nn.Module
    tables: Tensor

    def __init__(self, config: EbmConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.settings, self.shape, self.has_energy = config.model, shape, config.model.form != "epsilon"
        self.differentiates_in_forward = self.has_energy
        rows = [
            (
                each.signal**0.5,
                each.sigma,
                math.log(each.beta),
                math.log(each.least_variance),
                each.posterior_weights[0],
            )
            for each in levels_of(config.diffusion.noise_schedule, config.diffusion.steps)
        ]
        self.register_buffer("tables", torch.tensor(rows, dtype=torch.float32), persistent=False)

    @abstractmethod
    def branches(self, x: Tensor, t: int, conditions: Sequence[Condition]) -> Tensor:
        """The output f under each condition, as [conditions, batch, ...]."""

    def energy_terms(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the energy of each value. Summed over a sample, they give its energy."""
        residual = x - output.float() if self.settings.form == "energy_dae" else output.float()
        return self.settings.energy_scale * residual.square()

    def predict(self, network: Network, x: Tensor) -> Tensor:
        """Predict the noise in `x`.

        An energy's gradient is taken here, within `forward`, so that a compiled pass holds the whole graph.
        """
        if not self.has_energy:
            return network(x, False).float()
        will_train = torch.is_grad_enabled()

        def energy(x: Tensor) -> Tensor:
            return self.energy_terms(x, network(x, will_train)).sum()

        if torch.compiler.is_compiling():
            # The compiler cannot differentiate autograd.grad, while torch.func cannot checkpoint activations.
            gradient: Tensor = torch.func.grad(energy)(x)
            return gradient
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(energy(x), x, create_graph=will_train)[0]

    def noisy(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        scale, sigma, *_ = self._at(t, clean)
        return scale * clean + sigma * noise

    def _at(self, t: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        return self.tables[t].view(len(t), -1, *[1] * (like.ndim - 1)).unbind(1)

    def _draw_levels(self, batch: Tensor) -> Tensor:
        return torch.randint(len(self.tables), batch.shape[:1], device=batch.device)


class ImageDenoiser(Denoiser):
    network: LabelledUNet

    def __init__(self, config: EbmConfig, metadata: DataMetadata) -> None:
        super().__init__(config, (3, config.data.image_size, config.data.image_size))
        self.network = LabelledUNet(config.model, config.data.image_size, metadata)
        self._label_numbers = len(metadata.limits)

    def forward(self, pixels: Tensor, label: Tensor) -> dict[str, Tensor]:
        clean = as_images(pixels).contiguous()
        is_kept = torch.rand(len(clean), device=clean.device) >= self.settings.label_dropout
        small = shrunk(clean, factor) if (factor := self.settings.upscale_factor) else None
        return self.losses(clean, torch.randn_like(clean), self._draw_levels(clean), label, is_kept, small)

    def losses(
        self, clean: Tensor, noise: Tensor, t: Tensor, label: Tensor, is_kept: Tensor, small: Tensor | None = None
    ) -> dict[str, Tensor]:
        vector, noisy = self.network.embed(label, is_kept), self.noisy(clean, noise, t)
        noisy = noisy if small is None else with_small(noisy, small)
        output = self.predict(lambda x, twice: self.network.at_any_size(x, t, vector, twice), noisy)
        error = output[:, :3] - noise
        if not self.settings.learn_sigma:
            return {"loss": error.square().mean()}
        terms = {"mse": error.square().mean(), "bound": self._bound(clean, error.detach(), output[:, 3:], t)}
        return {"loss": terms["mse"] + _BOUND_WEIGHT * terms["bound"], **terms}

    def _bound(self, clean: Tensor, error: Tensor, variance: Tensor, t: Tensor) -> Tensor:
        """The variational bound in bits a dimension (Nichol and Dhariwal, 2021). It trains only the variance."""
        scale, sigma, log_most, log_least, clean_weight = self._at(t, clean)
        log_variance = log_least + (variance + 1) / 2 * (log_most - log_least)
        gap = clean_weight * sigma / scale * error  # the posterior's mean minus the model's
        excess = log_variance - log_least
        divergence = (excess + torch.expm1(-excess) + gap.square() * torch.exp(-log_variance)) / 2
        # The last step is scored by the mass that it gives to the pixel's own value.
        low, high = (torch.special.ndtr((gap + edge) * torch.exp(-log_variance / 2)) for edge in (-1 / 255, 1 / 255))
        mass = torch.where(clean > 0.999, 1, high) - torch.where(clean < -0.999, 0, low)
        nats = torch.where(t.view(-1, 1, 1, 1) == 0, -mass.clamp(min=1e-12).log(), divergence)
        return nats.mean() * len(self.tables) / math.log(2)

    def branches(self, x: Tensor, t: int, conditions: Sequence[Condition]) -> Tensor:
        blank = x.new_zeros(len(x), self._label_numbers)
        label = torch.cat([blank if each is None else blank + each for each in conditions])
        is_kept = torch.cat([x.new_full((len(x),), each is not None, dtype=torch.bool) for each in conditions])
        rows, vector = x.repeat(len(conditions), 1, 1, 1), self.network.embed(label, is_kept)
        return torch.unflatten(self.network.at_any_size(rows, x.new_full((len(rows),), t), vector), 0, (-1, len(x)))


class PlaneDenoiser(Denoiser):
    """One independent MLP for each 2D density. They train in the same run but share no weights."""

    network: nn.ModuleDict

    def __init__(self, config: EbmConfig, metadata: DataMetadata) -> None:
        super().__init__(config, (2,))
        sizes, zero_output = config.model.mlp, config.model.form != "energy_l2"
        self.network = nn.ModuleDict(
            {key: Mlp(sizes, len(self.tables), zero_output) for key in "ab"[: metadata.sizes[0]]}
        )

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        """`points` is [batch, densities, 2]."""
        return self.losses(points, torch.randn_like(points), self._draw_levels(points))

    def losses(self, clean: Tensor, noise: Tensor, t: Tensor) -> dict[str, Tensor]:
        def network(x: Tensor, _: bool) -> Tensor:
            return torch.stack([mlp(x[:, column], t) for column, mlp in enumerate(self.network.values())], 1)

        return {"loss": (self.predict(network, self.noisy(clean, noise, t)) - noise).square().mean()}

    def branches(self, x: Tensor, t: int, conditions: Sequence[Condition]) -> Tensor:
        mlps = dict[Condition, nn.Module](enumerate(self.network.values()))
        level = x.new_full((1,), t, dtype=torch.long)
        return torch.stack([mlps[condition](x, level) for condition in conditions])
