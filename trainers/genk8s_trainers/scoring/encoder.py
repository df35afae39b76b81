"""DINOv2 features of images."""

import functools

import xxhash
from torch import Tensor, nn

from genk8s_trainers.errors import UserError
from genk8s_trainers.networks.pretrained import Pretrained

_MODEL_TYPES = ("dinov2", "dinov2_with_registers")
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CHOICES = "Set eval.encoder to a DINOv2 model's hub name, folder or s3:// URL, or do without it by eval.count=0."


def identity_of(network: nn.Module, settings: str = "") -> str:
    digest = xxhash.xxh3_128(settings.encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


class Encoder(nn.Module):
    def __init__(self, network: nn.Module, resolution: int) -> None:
        super().__init__()
        self.network, self.resolution = network, resolution
        self.identity = identity_of(network, str(resolution))
        """A hash of the weights and the resolution, which together determine the features."""

    def forward(self, pixels: Tensor) -> Tensor:
        """The class token of each of these uint8 [count, height, width, 3] images."""
        size = (self.resolution, self.resolution)
        values = nn.functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, size, mode="bicubic", antialias=True)
        mean, deviation = (values.new_tensor(channels)[:, None, None] for channels in (_MEAN, _DEVIATION))
        features: Tensor = self.network(pixel_values=(values.clamp(0, 1) - mean) / deviation).pooler_output
        return features


@functools.lru_cache(maxsize=1)
def load_encoder(location: str, resolution: int) -> Encoder:
    source = Pretrained(location, _CHOICES)
    if source.config.model_type not in _MODEL_TYPES:
        raise source.wrong_kind()
    if resolution < (patch_size := source.config.patch_size):
        raise UserError(f"eval.resolution is below the encoder's patch size. Raise it to {patch_size} or more.")
    return Encoder(source.network(), resolution).eval()
