"""The UNet with the original's four label encoders, and the MLP of its 2D notebook."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.ebm.config import MlpConfig, ModelConfig
from genk8s_trainers.families.ebm.metadata import DataMetadata
from genk8s_trainers.networks.guided_unet import GuidedUNet, zeroed

_OBJECT_ATTRIBUTES = 5


def _label_layers(metadata: DataMetadata, width: int) -> dict[str, nn.Module]:
    sizes, layers = metadata.sizes, dict[str, nn.Module]()
    if metadata.encoder == "none":
        return layers
    if metadata.encoder in ("class", "position"):
        layers["label_emb"] = (nn.Embedding if metadata.encoder == "class" else nn.Linear)(sizes[0], width)
    else:
        attributes, is_pair = sizes[:_OBJECT_ATTRIBUTES], metadata.encoder == "relation"
        share = width // len(attributes)
        layers["obj_emb"] = nn.ModuleList(nn.Embedding(size, share) for size in attributes)
        layers["fc"] = nn.Linear(share * len(attributes), width // 3 if is_pair else width)
        if is_pair:
            layers["rel_emb"] = nn.Embedding(sizes[-1], width // 3)
    return layers | {"null_emb": nn.Embedding(1, width)}


class LabelledUNet(GuidedUNet):
    label_emb: nn.Module
    obj_emb: nn.ModuleList
    fc: nn.Linear
    rel_emb: nn.Embedding
    null_emb: nn.Embedding

    def __init__(self, config: ModelConfig, image_size: int, metadata: DataMetadata) -> None:
        layers, outputs = _label_layers(metadata, 4 * config.num_channels), 6 if config.learn_sigma else 3
        # With f = 0, the energy |f|^2 has no gradient anywhere and would never learn.
        super().__init__(
            config, image_size, 6 if config.upscale_factor else 3, outputs, layers, zero_output=config.form == "epsilon"
        )
        self.encoder = metadata.encoder

    def embed(self, label: Tensor, is_kept: Tensor) -> Tensor | None:
        """Embed `label` [batch, numbers]. Where `is_kept` is false, use the learned vector for "no label" instead."""
        if self.encoder == "none":
            return None
        if self.encoder == "position":
            vector = self.label_emb(label.float())
        elif self.encoder == "class":
            vector = self.label_emb(label[:, 0].long())
        elif self.encoder == "attributes":
            vector = self._object(label)
        else:
            first, second, relation = label.split(_OBJECT_ATTRIBUTES, dim=1)
            vector = torch.cat([self._object(first), self._object(second), self.rel_emb(relation[:, 0].long())], 1)
        return torch.where(is_kept[:, None], vector, self.null_emb.weight)

    def _object(self, attributes: Tensor) -> Tensor:
        vectors = [table(attributes[:, column].long()) for column, table in enumerate(self.obj_emb)]
        return cast(Tensor, self.fc(torch.cat(vectors, 1)))

    def at_any_size(self, x: Tensor, t: Tensor, vector: Tensor | None, plain_attention: bool = False) -> Tensor:
        """Run the UNet on any image size, by padding to a multiple of the stride and cropping the result."""
        height, width = x.shape[2:]
        if height % self.stride or width % self.stride:
            x = F.pad(x, (0, -width % self.stride, 0, -height % self.stride))
        return cast(Tensor, self(x, t, vector, plain_attention=plain_attention)[:, :, :height, :width])


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer, scale = zeroed(nn.Linear(inputs, outputs)), inputs**-0.5
    nn.init.trunc_normal_(layer.weight, std=scale, a=-2 * scale, b=2 * scale)
    return layer


class _MlpBlock(nn.Module):
    def __init__(self, config: MlpConfig) -> None:
        super().__init__()
        inner = config.widen * config.h_dim
        self.norm = nn.LayerNorm(config.h_dim)
        self.fc_in, self.fc_time = _linear(config.h_dim, inner), _linear(config.emb_dim, inner)
        self.fc_mid, self.fc_out = _linear(inner, inner), zeroed(nn.Linear(inner, config.h_dim))

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        inner = F.silu(self.fc_in(F.silu(self.norm(features))) + self.fc_time(embedding))
        return cast(Tensor, features + self.fc_out(F.silu(self.fc_mid(inner))))


class Mlp(nn.Module):
    def __init__(self, config: MlpConfig, levels: int, zero_output: bool) -> None:
        super().__init__()
        self.time_emb = nn.Embedding(levels, config.emb_dim)
        nn.init.trunc_normal_(self.time_emb.weight)
        self.input = _linear(2, config.h_dim)
        self.blocks = nn.ModuleList(_MlpBlock(config) for _ in range(config.n_layers))
        self.output = zeroed(nn.Linear(config.h_dim, 2)) if zero_output else _linear(config.h_dim, 2)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        features, embedding = self.input(x), self.time_emb(t)
        for block in self.blocks:
            features = block(features, embedding)
        return cast(Tensor, self.output(features))
