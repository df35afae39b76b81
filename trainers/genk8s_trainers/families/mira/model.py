"""The whole model with its training loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.mira.config import MiraConfig
from genk8s_trainers.families.mira.encoders import Encoder
from genk8s_trainers.families.mira.initialisation import begin_smooth
from genk8s_trainers.families.mira.renderer import Renderer, Views
from genk8s_trainers.families.mira.transformer import TriplaneTransformer
from genk8s_trainers.scoring.lpips import Lpips


class Reconstructor(nn.Module):
    def __init__(self, config: MiraConfig, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.transformer = TriplaneTransformer(config.model, encoder.token_dim)
        self.renderer = Renderer(config.model, config.render)
        if config.model.init == "smooth":
            begin_smooth(self.transformer.decoder, self.renderer.decoder)
        self.weights = config.loss
        self.lpips = Lpips(config.lpips, config.loss.lpips_net) if config.loss.lpips_weight else None

    @property
    def device(self) -> torch.device:
        return self.transformer.decoder.pos_embed.device

    def planes(self, source: Tensor, source_camera: Tensor) -> Tensor:
        """Predict the planes from uint8 images [objects, size, size, 3] and their cameras [objects, 20]."""
        with torch.no_grad():
            tokens = self.encoder(as_images(source))
        planes: Tensor = self.transformer(tokens, source_camera)
        return planes

    def forward(self, source: Tensor, source_camera: Tensor, cameras: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`targets` are uint8 [objects, views, size, size, 4]: the colours on white, and the silhouette."""
        return self.loss(self.renderer(self.planes(source, source_camera), cameras, targets.shape[2]), targets)

    def loss(self, views: Views, targets: Tensor) -> dict[str, Tensor]:
        colours, silhouettes = as_images(targets).split([3, 1], 2)
        terms = {"mse": F.mse_loss(views.rgb, colours)}
        loss = terms["mse"]
        if self.lpips is not None:
            terms["lpips"] = perceptual_distance(self.lpips, views.rgb.flatten(0, 1), colours.flatten(0, 1)).mean()
            loss = loss + self.weights.lpips_weight * terms["lpips"]
        if self.weights.mask_weight:
            terms["mask_mse"] = F.mse_loss(views.opacity, silhouettes)
            loss = loss + self.weights.mask_weight * terms["mask_mse"]
        return {"loss": loss, **terms}


def as_images(pixels: Tensor) -> Tensor:
    """Convert uint8 [..., height, width, channels] to floats [..., channels, height, width] in [0, 1]."""
    return pixels.movedim(-1, -3) / 255


def perceptual_distance(lpips: Lpips, images: Tensor, targets: Tensor) -> Tensor:
    """Return the LPIPS distance of each pair of images in [0, 1]."""
    distances: Tensor = lpips(2 * images - 1, 2 * targets - 1)
    return distances
