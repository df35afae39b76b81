"""The tokenizer with its training loss."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from genk8s_trainers.families.vq.config import ModelConfig
from genk8s_trainers.families.vq.discriminator import Discriminator
from genk8s_trainers.families.vq.reseeding import Reseeder
from genk8s_trainers.networks.pixels import as_images
from genk8s_trainers.networks.tokenizers.base import nearest
from genk8s_trainers.networks.tokenizers.llamagen import LlamaGenTokenizer
from genk8s_trainers.scoring.lpips import Lpips

_ENTROPY_TEMPERATURE = 0.01


class Autoencoder(LlamaGenTokenizer):
    def __init__(self, config: ModelConfig) -> None:
        sizes = dataclasses.asdict(config)
        commit_weight, entropy_weight = sizes.pop("commit_loss_beta"), sizes.pop("entropy_loss_ratio")
        super().__init__(**sizes)
        self.commit_weight, self.entropy_weight = commit_weight, entropy_weight
        self.lpips_weight = 0.0
        self.lpips: Lpips | None = None
        self.discriminator: Discriminator | None = None
        self.reseeder: Reseeder | None = None

    def forward(self, pixels: Tensor, phase: str = "tokenizer") -> dict[str, Tensor]:
        images = as_images(pixels)
        latents, codebook = self.to_latents(images), self.codebook()
        codes = nearest(latents, codebook)
        chosen = F.embedding(codes, codebook)
        # Straight-through estimator: the decoder sees the quantised vectors, and the gradient skips the quantisation.
        reconstruction = self.from_latents(latents + (chosen - latents).detach())
        if self.discriminator is not None and phase == "discriminator":
            return {"loss": self.discriminator(images, reconstruction.detach())}
        if self.reseeder is not None and self.training:
            self.reseeder.observe(latents.flatten(0, 2), codes.flatten())
        terms = {
            "reconstruction_loss": F.mse_loss(reconstruction.float(), images),
            "codebook_loss": F.mse_loss(chosen, latents.detach()),
            "commit_loss": self.commit_weight * F.mse_loss(latents, chosen.detach()),
        }
        if self.entropy_weight:
            terms["entropy_loss"] = self.entropy_weight * _entropy_term(latents.flatten(0, 2), codebook)
        if self.lpips is not None:
            terms["lpips_loss"] = self.lpips_weight * self.lpips(reconstruction, images).mean()
        # Held-out losses leave this term out. The discriminator keeps changing, so it is not comparable over time.
        if self.discriminator is not None and self.training:
            terms["adversarial_loss"] = self.discriminator.adversarial_loss(reconstruction)
        usage = codebook.new_zeros(self.vocab_size).index_fill_(0, codes.flatten(), 1).mean()
        return {"loss": torch.stack(list(terms.values())).sum(), **terms, "batch_usage": usage}


def _entropy_term(latents: Tensor, codebook: Tensor) -> Tensor:
    """Low when each cell is sure of its code, and the cells together use all codes."""
    with torch.autocast(latents.device.type, enabled=False):
        # This is -|z - e|² without the term |z|², which is the same for every code and cancels in the softmax.
        closeness = 2 * latents @ codebook.T - codebook.square().sum(1)
    log_probs = (closeness / _ENTROPY_TEMPERATURE).log_softmax(1)
    probs = log_probs.exp()
    average = probs.mean(0)
    return (average * (average + 1e-5).log()).sum() - (probs * log_probs).sum(1).mean()
