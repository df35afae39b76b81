"""LPIPS 0.1 (Zhang et al., arXiv:1801.03924): how different two images look, by AlexNet's or VGG-16's features."""

import dataclasses
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.config.lpips import SMALLEST_SIDE, LpipsConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import exists, fetch
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.networks.shapes_only import needs_weights

_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_LARGEST_CHANNEL_FILE = 2**20


@dataclasses.dataclass(frozen=True)
class _Layer:
    index: int
    """Its number in torchvision's `features`."""
    width: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1


# Each trunk has five stages, and LPIPS compares the features after each (a tap).
_STAGES = {
    "alex": [
        [_Layer(0, 64, 11, 4, 2)],
        [_Layer(3, 192, 5, 1, 2)],
        [_Layer(6, 384)],
        [_Layer(8, 256)],
        [_Layer(10, 256)],
    ],
    "vgg": [
        [_Layer(index, width) for index in indices]
        for width, indices in (
            (64, (0, 2)),
            (128, (5, 7)),
            (256, (10, 12, 14)),
            (512, (17, 19, 21)),
            (512, (24, 26, 28)),
        )
    ],
}
_POOL_BEFORE_STAGE = {"alex": (0, 3, 3, 0, 0), "vgg": (0, 2, 2, 2, 2)}


class Lpips(nn.Module):
    """The LPIPS distance. Its weights are non-persistent buffers, so a model that holds it neither trains nor saves
    them.

    The files are read at the first call, so sampling from such a model does not need them. That call must not be
    compiled, and the engine's first call never is.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, config: LpipsConfig, net: str) -> None:
        super().__init__()
        self.config, self.net, self._is_loaded = config, net, False
        self.register_buffer("shift", torch.tensor(_SHIFT).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", torch.tensor(_SCALE).view(3, 1, 1), persistent=False)
        for name, shape in (trunk_shapes(net) | channel_shapes(net)).items():
            self.register_buffer(_buffer_name(name), torch.zeros(shape), persistent=False)

    def load(self) -> "Lpips":
        """Read the files now, if that has not been done."""
        if not self._is_loaded and needs_weights():
            self._fill("channels", channel_shapes(self.net))
            self._fill(self.net, trunk_shapes(self.net))
            self._is_loaded = True
        return self

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """One float32 distance for each pair of [batch, 3, height, width] images in [-1, 1]."""
        return self.by_tap(images, targets).sum(0)

    def by_tap(self, images: Tensor, targets: Tensor) -> Tensor:
        """The five terms of each distance: [5, batch]."""
        if min(images.shape[2:]) < SMALLEST_SIDE[self.net]:
            raise UserError(
                f"LPIPS with {self.net} needs images of {SMALLEST_SIDE[self.net]} pixels a side or more, and these "
                f"are {images.shape[3]}x{images.shape[2]}. Use larger ones, or do without LPIPS."
            )
        self.load()
        # The targets get a pass of their own, which needs no gradient and so keeps no activations.
        pairs = zip(self._features(images), self._features(targets), strict=True)
        return torch.stack(
            [
                ((ours - theirs).square() * self._tensor(f"lin{tap}.model.1.weight")).sum(1).mean((1, 2))
                for tap, (ours, theirs) in enumerate(pairs)
            ]
        )

    def _features(self, images: Tensor) -> Iterator[Tensor]:
        values = (images - self.shift) / self.scale
        for pool, stage in zip(_POOL_BEFORE_STAGE[self.net], _STAGES[self.net], strict=True):
            if pool:
                values = F.max_pool2d(values, pool, 2)
            for layer in stage:
                weight, bias = (self._tensor(f"features.{layer.index}.{part}") for part in ("weight", "bias"))
                values = F.conv2d(values, weight, bias, layer.stride, layer.padding).relu()
            # In half precision the epsilon would be 0.
            exact = values.float()
            yield exact / (torch.linalg.vector_norm(exact, dim=1, keepdim=True) + 1e-10)

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = getattr(self, _buffer_name(name))
        return tensor

    @torch.no_grad()
    def _fill(self, key: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        location, advice = self.config.location(key), self.config.advice(key)
        if location is None:
            raise UserError(f"LPIPS needs lpips.{key}. {advice}")
        if not exists(location):
            raise UserError(f"There is nothing at {location}. {advice}")
        tensors = _read_channels(location, self.net) if key == "channels" else read_weights(location).tensors
        for name, shape in shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise UserError(f"{location} is not for LPIPS with {self.net}: it has no {name} of {shape}. {advice}")
            self._tensor(name).copy_(tensors[name])


def trunk_shapes(net: str) -> dict[str, tuple[int, ...]]:
    """Return the names and shapes of the tensors that are read from torchvision's file."""
    shapes: dict[str, tuple[int, ...]] = {}
    width = 3
    for layer in (layer for stage in _STAGES[net] for layer in stage):
        shapes[f"features.{layer.index}.weight"] = (layer.width, width, layer.kernel, layer.kernel)
        shapes[f"features.{layer.index}.bias"] = (layer.width,)
        width = layer.width
    return shapes


def channel_shapes(net: str) -> dict[str, tuple[int, ...]]:
    return {f"lin{tap}.model.1.weight": (1, stage[-1].width, 1, 1) for tap, stage in enumerate(_STAGES[net])}


def _buffer_name(name: str) -> str:
    return name.replace(".", "_")


def _read_channels(location: str, net: str) -> dict[str, Tensor]:
    path = fetch(location)
    if path.is_dir():
        return read_weights(f"{location.rstrip('/')}/{net}.pth").tensors
    if path.suffix.lower() != ".whl":
        return read_weights(location).tensors
    try:
        with zipfile.ZipFile(path) as wheel, wheel.open(f"lpips/weights/v0.1/{net}.pth") as member:
            content = member.read(_LARGEST_CHANNEL_FILE)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, f"{net}.pth")).write_bytes(content)
            return read_weights(str(file)).tensors
    except (OSError, EOFError, KeyError, zipfile.BadZipFile, zlib.error, UserError):
        raise UserError(f"{location} is not a whole wheel of lpips 0.1.4. Download it again.") from None
