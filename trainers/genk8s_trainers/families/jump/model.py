"""The model, which joins a network and a noising process to give the loss and samples."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.config import ModelConfig
from genk8s_trainers.families.jump.mlp import Mlp
from genk8s_trainers.families.jump.processes import Gaussian, Jumps
from genk8s_trainers.families.jump.schedules import Schedule
from genk8s_trainers.families.jump.unet import Unet

Map = Callable[[Tensor], Tensor]

_ROOT = math.sqrt(3 / 8)
# The inverse of Freeman and Tukey's transform has a pole at 0.
_LEAST_DIVISOR = 1e-6


def _same(values: Tensor) -> Tensor:
    return values


_TRANSFORMS: dict[str, tuple[Map, Map]] = {
    "none": (_same, _same),
    "anscombe": (lambda y: 2 * ((y + 3 / 8).sqrt() - _ROOT), lambda o: (o / 2 + _ROOT) ** 2 - 3 / 8),
    "freeman-tukey": (
        lambda y: (1 + y).sqrt() + y.sqrt(),
        lambda o: (o**2 - 1) ** 2 / (4 * o**2).clamp(min=_LEAST_DIVISOR),
    ),
    "log": (torch.log1p, torch.expm1),
    "normalize": (lambda y: 2 * y - 1, lambda o: (o + 1) / 2),
}
_ACTIVATIONS: dict[str, Map] = {"none": _same, "relu": F.relu, "softplus": F.softplus, "sigmoid": torch.sigmoid}


class Model(nn.Module):
    def __init__(self, settings: ModelConfig, schedule: Schedule, shape: tuple[int, ...]) -> None:
        """`shape` is a sample's: its columns, or its channels, height and width."""
        super().__init__()
        self.settings = diffusion = schedule.settings
        self.process = (Jumps if diffusion.is_jump else Gaussian)(schedule)
        outputs = shape[0] * (diffusion.bits or 1)
        inputs = outputs * (2 if diffusion.p_self_cond else 1)
        self.state_shape = (outputs, *shape[1:])
        steps = None if diffusion.continuous else diffusion.timesteps
        # The attribute has this name so that the tensors' names match the original's.
        self._model = Mlp(settings, inputs, outputs, steps) if len(shape) == 1 else Unet(settings, inputs, outputs)
        predicts_noise = diffusion.is_jump and diffusion.pred_type != "x_0"
        is_activated = diffusion.is_jump and not predicts_noise and settings.transform != "normalize"
        self._before, after = _TRANSFORMS[settings.transform]
        self._after = _same if predicts_noise else after
        self._activation = _ACTIVATIONS[settings.out_activation if is_activated else "none"]

    def forward(self, x: Tensor) -> Tensor:
        return self.process.losses(self.network, self.encode(x), self.process.draw_times(x)).mean()

    def network(self, y: Tensor, t: Tensor) -> Tensor:
        return self._after(self._activation(self._model(self._before(y), t).float()))

    def draw(self, count: int, use_pred: bool = False, progress_every: int = 0) -> list[Tensor]:
        """Return a list that ends with the samples.

        With `progress_every`, intermediate predictions come before them.
        """
        stages = []
        for done, (prediction, state) in enumerate(self.process.chain(self.network, (count, *self.state_shape))):
            left = self.settings.timesteps - done
            if progress_every and left % progress_every == 0:
                stages.append(prediction)
            if left == 1:
                stages.append(prediction if use_pred else state)
        if not stages[-1].isfinite().all():
            raise UserError("The model's samples are not finite. Take an earlier --step, or set diffusion.clip_max.")
        return [self.decode(stage) for stage in stages]

    def encode(self, x: Tensor) -> Tensor:
        """Map data to the space in which the process works: split into bits if it uses them, and normalised."""
        if self.settings.bits:
            bits = (x.long()[:, :, None] >> self._places(x) & 1).flatten(1, 2).float()
            x = bits if self.settings.is_jump else 2 * bits - 1
        mean, deviation = self.settings.normalize or (0, 1)
        return (x - mean) / deviation

    def decode(self, x: Tensor) -> Tensor:
        mean, deviation = self.settings.normalize or (0, 1)
        x = x * deviation + mean
        if self.settings.bits:
            bits = ((x.round() if self.settings.is_jump else x) > 0).unflatten(1, (-1, self.settings.bits))
            x = (bits.long() << self._places(x)).sum(2).float()
        return x

    def _places(self, x: Tensor) -> Tensor:
        """The bits' exponents, most significant first, to broadcast against the axis after the features."""
        return torch.arange(self.settings.bits - 1, -1, -1, device=x.device).view(-1, *[1] * (x.ndim - 2))
