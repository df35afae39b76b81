"""The adversarial term: a patch discriminator (Isola et al.) with the hinge loss."""

import itertools

import torch
from torch import Tensor, nn

from genk8s_trainers.families.vq.config import AdversarialConfig


class Discriminator(nn.Module):
    weight: Tensor

    def __init__(self, config: AdversarialConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.width * min(2**level, 8) for level in range(config.layers + 1)]
        self.main = nn.Sequential(nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(0.2))
        for level, (inputs, width) in enumerate(itertools.pairwise(widths), 1):
            self.main.append(nn.Conv2d(inputs, width, 4, 2 if level < config.layers else 1, 1, bias=False))
            # Keep no running statistics: it never runs in eval mode, and they would differ between processes.
            self.main.extend([nn.BatchNorm2d(width, track_running_stats=False), nn.LeakyReLU(0.2)])
        # This layer has no bias. Its gradients from real and fake images would cancel until a margin is reached.
        self.main.append(nn.Conv2d(widths[-1], 1, 4, 1, 1, bias=False))
        for layer in self.main:
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                nn.init.normal_(layer.weight, float(isinstance(layer, nn.BatchNorm2d)), 0.02)
        # The loss weight is a tensor that is 0 until `adversarial.start`. Skipping the loss instead would cause a
        # recompilation, and leave parameters without a gradient.
        self.register_buffer("weight", torch.zeros(()), persistent=False)

    def begin_step(self, step: int) -> None:
        self.weight.fill_(self.config.weight if step >= self.config.start else 0)

    def forward(self, images: Tensor, reconstruction: Tensor) -> Tensor:
        """Its own loss."""
        real, fake = self.main(images).float(), self.main(reconstruction).float()
        loss: Tensor = self.weight * ((1 - real).relu().mean() + (1 + fake).relu().mean()) / 2
        return loss

    def adversarial_loss(self, reconstruction: Tensor) -> Tensor:
        """The tokenizer's term."""
        loss: Tensor = -self.weight * self.main(reconstruction).float().mean()
        return loss
