"""Density and colour at any point, from three planes of features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Field(nn.Module):
    """The MLP that turns triplane features into density and colour.

    Bilinear sampling commutes with a linear layer. So the first layer is applied once to the planes' texels, which are
    far fewer than the sampled points.
    """

    def __init__(self, channels: int, width: int, density_gain: float) -> None:
        super().__init__()
        self.density_gain = density_gain
        first, second, third, last = layers = [
            nn.Linear(*sizes) for sizes in ((3 * channels, width), (width, width), (width, width), (width, 4))
        ]
        self.net = nn.ModuleList([first, nn.ReLU(True), second, nn.ReLU(True), third, nn.ReLU(True), last])
        for layer in layers:
            nn.init.zeros_(layer.bias)

    def prepare(self, planes: Tensor) -> Tensor:
        """Apply the first layer's weight to planes [objects, 3, channels, side, side]. `forward` takes the result."""
        weight = self.net.get_parameter("0.weight").unflatten(1, (3, -1))
        return torch.einsum("wpc,npcyx->pnwyx", weight, planes).float().contiguous()

    def forward(self, prepared: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The raw density [objects, count] and the colour at points [objects, count, 3] of the cube from -1 to 1."""
        first, second, third = map(sample_plane, prepared, plane_coordinates(points))
        hidden = (first + second).add_(third).add_(self.net.get_parameter("0.bias")[:, None])
        # Keep the channels first, as `grid_sample` returns them. A transpose would cost more than a layer.
        for index in (2, 4, 6):
            weight, bias = (self.net.get_parameter(f"{index}.{part}") for part in ("weight", "bias"))
            hidden = torch.baddbmm(bias[:, None], weight.expand(len(hidden), -1, -1), hidden.relu_())
        return self.outputs(hidden.mT)

    def outputs(self, last_layer: Tensor) -> tuple[Tensor, Tensor]:
        raw = last_layer.float()
        # Stretch the sigmoid slightly beyond [0, 1], so that pure black and white can be reached.
        return self.density_gain * raw[..., 0], 1.002 * raw[..., 1:].sigmoid() - 0.001


def plane_coordinates(points: Tensor) -> list[Tensor]:
    x, y, z = points.unbind(-1)
    return [torch.stack(pair, -1) for pair in ((x, y), (x, z), (z, y))]


def sample_plane(plane: Tensor, coordinates: Tensor) -> Tensor:
    """Sample a plane bilinearly, which gives [objects, channels, count]."""
    return F.grid_sample(plane, coordinates[:, None], align_corners=False).squeeze(2)


def density_of(raw: Tensor) -> Tensor:
    return F.softplus(raw - 1)
