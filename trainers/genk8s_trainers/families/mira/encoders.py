"""The frozen image encoders. Each takes [count, 3, size, size] in [0, 1]."""

import inspect
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira.config import EncoderConfig
from genk8s_trainers.networks.pretrained import Pretrained

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_PIXEL_PATCH, _PLACE_WAVES = 6, 4
_VIT_SCALE = 0.25


class _Frozen(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, network: Any, normalisation: tuple[list[float], list[float]]) -> None:
        super().__init__()
        self.model: Any = network
        for name, values in zip(("mean", "deviation"), normalisation, strict=True):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that dropout is off even while the rest of the model trains."""
        return super().train(False)

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


class VitEncoder(_Frozen):
    def __init__(self, location: str, size: int) -> None:
        source = Pretrained(location, "Set encoder.name to a ViT's hub name, folder or s3:// URL.")
        config = getattr(source.config, "vision_config", source.config)
        if not isinstance(getattr(config, "patch_size", None), int) or not hasattr(config, "num_attention_heads"):
            raise source.wrong_kind()
        if size % config.patch_size:
            raise UserError(
                f"{location} sees patches of {config.patch_size} pixels, so encoder.source_size={size} would cut off "
                f"the image's edge. Set it to {-(-size // config.patch_size) * config.patch_size}."
            )
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0
        network = source.network(unused=("pooler.",), only_safetensors=False)
        super().__init__(getattr(network, "vision_model", network), source.normalisation() or _IMAGENET)
        self.token_dim: int = config.hidden_size
        self.patches_a_side: int = size // config.patch_size
        # DINOv2 always interpolates its position embeddings to the image's size. Other ViTs must be told to.
        accepted = inspect.signature(self.model.forward).parameters
        self._options = {name: True for name in ("interpolate_pos_encoding",) if name in accepted}

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.model(pixel_values=self.normalised(images), **self._options).last_hidden_state
        return tokens


class PixelEncoder(nn.Module):
    """An encoder without weights. Each token holds a patch's pixels and sinusoids of its position."""

    token_dim = 3 * _PIXEL_PATCH**2 + 4 * _PLACE_WAVES

    def __init__(self, patches_a_side: int) -> None:
        super().__init__()
        self.side = patches_a_side

    def forward(self, images: Tensor) -> Tensor:
        size = self.side * _PIXEL_PATCH
        ink = 1 - F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        patches = 2 * F.unfold(ink, _PIXEL_PATCH, stride=_PIXEL_PATCH).mT
        steps = (torch.arange(self.side, device=images.device) + 0.5) / self.side
        waves = torch.pi * torch.arange(1, _PLACE_WAVES + 1, device=images.device)
        angles = (torch.cartesian_prod(steps, steps).view(-1, 2, 1) * waves).flatten(1).expand(len(images), -1, -1)
        return torch.cat([patches, 2 * angles.cos(), 2 * angles.sin()], -1)


class VitWithPixels(nn.Module):
    def __init__(self, vit: VitEncoder) -> None:
        super().__init__()
        self.vit, self.pixels = vit, PixelEncoder(vit.patches_a_side)
        self.token_dim = vit.token_dim + self.pixels.token_dim

    def forward(self, images: Tensor) -> Tensor:
        tokens, pixels = self.vit(images), self.pixels(images)
        # The class token and registers come first, and have no pixels.
        pixels = F.pad(pixels, (0, 0, tokens.shape[1] - pixels.shape[1], 0))
        # Scale the ViT's features down, or its many channels would outweigh the few pixel channels.
        return torch.cat([_VIT_SCALE * F.layer_norm(tokens, tokens.shape[-1:]), pixels], -1)


Encoder = VitEncoder | PixelEncoder | VitWithPixels


def build_encoder(config: EncoderConfig) -> Encoder:
    if config.name is None:
        return PixelEncoder(-(-config.source_size // _PIXEL_PATCH))
    vit = VitEncoder(config.name, config.source_size)
    return VitWithPixels(vit) if config.add_pixels else vit


class Clip(_Frozen):
    def __init__(self, location: str) -> None:
        source = Pretrained(location, "Set eval.clip to a CLIP model's hub name, folder or s3:// URL, or null.")
        if source.config.model_type != "clip":
            raise source.wrong_kind()
        super().__init__(source.network(only_safetensors=False), source.normalisation() or _CLIP)
        self.size: int = source.config.vision_config.image_size

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the cosine similarity of each pair's embeddings."""
        return F.cosine_similarity(self._embed(images), self._embed(targets))

    def _embed(self, images: Tensor) -> Tensor:
        resized = F.interpolate(images, (self.size, self.size), mode="bicubic", antialias=True).clamp(0, 1)
        pooled = self.model.vision_model(pixel_values=self.normalised(resized)).pooler_output
        embedded: Tensor = self.model.visual_projection(pooled)
        return embedded
