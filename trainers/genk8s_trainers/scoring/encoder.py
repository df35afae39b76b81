"""DINOv2 features of pictures."""

import functools
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from genk8s_trainers.errors import UserError
from genk8s_trainers.family import missing_extra
from genk8s_trainers.inputs import fetch, is_hub_name

_MODEL_TYPES = ("dinov2", "dinov2_with_registers")
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CHOICES = "Set eval.encoder to a DINOv2 model's hub name, folder or s3:// URL, or do without it by eval.count=0."


class Encoder(nn.Module):
    def __init__(self, network: nn.Module, resolution: int) -> None:
        super().__init__()
        self.network, self.resolution = network, resolution
        digest = xxhash.xxh3_128(str(resolution).encode())
        for tensor in network.state_dict().values():
            digest.update(tensor.contiguous().numpy().data)
        self.identity = digest.hexdigest()
        """Changes with anything that changes the features."""

    def forward(self, pixels: Tensor) -> Tensor:
        """The class token of each of these uint8 [count, height, width, 3] pictures."""
        size = (self.resolution, self.resolution)
        values = nn.functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, size, mode="bicubic", antialias=True)
        mean, deviation = (values.new_tensor(channels)[:, None, None] for channels in (_MEAN, _DEVIATION))
        features: Tensor = self.network(pixel_values=(values.clamp(0, 1) - mean) / deviation).pooler_output
        return features


@functools.lru_cache(maxsize=1)
def load_encoder(location: str, resolution: int) -> Encoder:
    try:
        import transformers
    except ModuleNotFoundError:
        raise missing_extra("transformers", "randar") from None
    from safetensors import SafetensorError

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    place: Path | str = location if is_hub_name(location) else fetch(location)
    if isinstance(place, Path) and place.is_file():
        place = place.parent
    # Neither code nor a pickle that comes with the model is ever loaded.
    safely: dict[str, Any] = {"trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(place, **safely)
        if config.model_type not in _MODEL_TYPES:
            raise UserError(f"{location} is a {config.model_type} model. {_CHOICES}")
        network, loading = transformers.AutoModel.from_pretrained(
            place, config=config, use_safetensors=True, output_loading_info=True, **safely
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"Cannot load the encoder {location}: {reason}\n{_CHOICES}") from None
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"The encoder {location} lacks {len(missing)} tensors, such as {missing[0]}. Copy it again.")
    if resolution < config.patch_size:
        raise UserError(f"eval.resolution is below the encoder's patch size. Raise it to {config.patch_size} or more.")
    return Encoder(network.to(torch.float32), resolution).eval().requires_grad_(False)
