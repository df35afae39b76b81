"""The UNet as a velocity field, with its training loss."""

import functools
from typing import cast

import torch
from torch import Tensor, nn

from genk8s_trainers.families.flowsr.config import FlowSrConfig
from genk8s_trainers.families.flowsr.degrading import enlarged, mirrored, padded, perturbed, resized, shrunk
from genk8s_trainers.families.flowsr.losses import distillation_losses, pixel_errors, times_of, weights_of
from genk8s_trainers.networks.guided_unet import GuidedUNet
from genk8s_trainers.networks.pixels import as_images
from genk8s_trainers.scoring.lpips import Lpips

FIRST_CONVOLUTION = "input_blocks.0.0.weight"
_LAST_TIMESTEP = 999
_LPIPS_SIZE = [128, 128]


class Flow(GuidedUNet):
    """The velocity field.

    It subclasses the UNet instead of holding one, so that its tensors keep the original's names.
    """

    label_emb: nn.Embedding

    def __init__(self, config: FlowSrConfig) -> None:
        sizes = config.model
        labels = {"label_emb": nn.Embedding(sizes.num_classes, 4 * sizes.num_channels)} if sizes.num_classes else {}
        # The last three outputs are guided diffusion's variances. They are unused, but its weights have them.
        super().__init__(sizes, sizes.img_size, 6 if config.fm_model.use_cond else 3, 6, labels)
        self.config = config
        self.lpips = Lpips(config.lpips, "vgg") if config.loss.type.startswith("lpips") else None
        self.teacher: Flow | None = None

    @property
    def device(self) -> torch.device:
        return cast(nn.Linear, self.time_embed[0]).weight.device

    def network(self, inputs: Tensor, timesteps: Tensor, labels: Tensor | None) -> Tensor:
        embedded = self.label_emb(labels) if self.config.model.num_classes else None
        outputs = super().forward(inputs, timesteps, embedded)
        if not self.config.model.use_input_skip:
            return outputs
        return outputs + nn.functional.pad(inputs, (0, 0, 0, 0, 0, 6 - inputs.shape[1]))

    def velocity(self, x: Tensor, times: Tensor, condition: Tensor, labels: Tensor | None = None) -> Tensor:
        inputs = torch.cat([x, condition], 1) if self.config.fm_model.use_cond else x
        outputs = self.network(padded(inputs, self.stride), _LAST_TIMESTEP * times, labels)
        return outputs[:, :3, : x.shape[2], : x.shape[3]].float()

    def forward(  # type: ignore[override]
        self, pixels: Tensor, labels: Tensor | None = None, small: Tensor | None = None
    ) -> Tensor | dict[str, Tensor]:
        """`small` holds the degraded pixels, if the data set makes them."""
        across, down, down_draw, time_draw = torch.rand(4, len(pixels), device=pixels.device)

        def augmented(given: Tensor) -> Tensor:
            is_flipped = self.training and self.config.data.use_aug
            return mirrored(as_images(given), across < 0.5, down < 0.5, down_draw) if is_flipped else as_images(given)

        clean = augmented(pixels)
        small = shrunk(clean, self.config.ir) if small is None else augmented(small)
        noises = (torch.randn(like.shape, device=like.device) for like in (small, clean))
        condition, start = self.ends(small, *noises)
        if self.teacher is None:
            return self.loss(clean, condition, start, times_of(time_draw, self.config.fm_model), labels)
        student, teacher = (
            functools.partial(flow.velocity, condition=condition, labels=labels) for flow in (self, self.teacher)
        )
        return distillation_losses(student, teacher, start, time_draw, self.config.distill, self.config.loss.type)

    def ends(self, small: Tensor, small_noise: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The condition and the start of the flow, at the size of `noise`."""
        ir = self.config.ir
        condition = enlarged(small + ir.sigma_y * small_noise, ir)[:, :, : noise.shape[2], : noise.shape[3]]
        return condition, perturbed(condition, noise, ir)

    def loss(self, clean: Tensor, condition: Tensor, start: Tensor, times: Tensor, labels: Tensor | None) -> Tensor:
        x = start.lerp(clean, times.view(-1, 1, 1, 1))
        return self.loss_of(self.velocity(x, times, condition, labels), clean, start, times)

    def loss_of(self, velocity: Tensor, clean: Tensor, start: Tensor, times: Tensor) -> Tensor:
        settings, differences = self.config.loss, velocity - (clean - start)
        if self.lpips is None:
            errors = pixel_errors(differences, settings.type)
        else:
            # LPIPS compares images, so take the image that this velocity leads to: x_t + (1 - t) v.
            guess = clean + (1 - times).view(-1, 1, 1, 1) * differences
            errors = self.lpips(*(resized(images, _LPIPS_SIZE, "bilinear") for images in (guess, clean)))[:, None]
            if also := settings.type.partition("+")[2]:
                errors = errors + pixel_errors(differences, also).mean(1, keepdim=True)
        reduced = errors.mean(1) if settings.reduce_mean else errors.sum(1) / 2
        return (weights_of(times, settings.weight_schedule, self.config.fm_model) * reduced).mean()
