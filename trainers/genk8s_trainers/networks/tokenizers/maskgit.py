"""MaskGIT's VQ tokenizer (Chang et al., arXiv:2202.04200), for frozen use, under the names of its PyTorch weights."""

from collections.abc import Sequence
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.layers import Residual, conv3x3, group_norm, named_sequential
from genk8s_trainers.networks.tokenizers.base import Tokenizer, nearest, resized


class _Residual(Residual):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width, dropout=0.0, bias=False)
        self.nin_shortcut = nn.Conv2d(width, width, 1, bias=False) if inputs != width else None

    def forward(self, features: Tensor) -> Tensor:
        branch = self.branch(features)
        # Where the width changes, the shortcut takes the branch, not the input. The published weights need this quirk.
        return branch.add(features if self.nin_shortcut is None else self.nin_shortcut(branch))


def _blocks(inputs: int, width: int, count: int) -> nn.Module:
    return nn.Sequential(*(_Residual(width if index else inputs, width) for index in range(count)))


def _encoder(base: int, widths: Sequence[int], blocks: int, z_channels: int) -> nn.Module:
    levels = [named_sequential(block=_blocks(*sizes, blocks)) for sizes in zip([base, *widths], widths, strict=False)]
    for level in levels[:-1]:
        level.add_module("pool", nn.AvgPool2d(2))
    return named_sequential(
        conv_in=conv3x3(3, base, bias=False),
        down=nn.Sequential(*levels),
        mid=_blocks(widths[-1], widths[-1], blocks),
        norm_out=group_norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=nn.Conv2d(widths[-1], z_channels, 1),
    )


class _Decoder(nn.Module):
    def __init__(self, widths: Sequence[int], blocks: int, z_channels: int) -> None:
        super().__init__()
        self.conv_in = conv3x3(z_channels, widths[-1])
        self.mid = _blocks(widths[-1], widths[-1], blocks)
        inputs = [*widths[1:], widths[-1]]
        self.up = nn.ModuleList(
            named_sequential(block=_blocks(*sizes, blocks)) for sizes in zip(inputs, widths, strict=True)
        )
        for level, width in zip(self.up[1:], widths[1:], strict=True):
            level.add_module("enlarge", nn.Upsample(scale_factor=2.0))
            level.add_module("upsample_conv", conv3x3(width, width))
        self.norm_out = group_norm(widths[0])
        self.conv_out = conv3x3(widths[0], 3)

    def forward(self, latents: Tensor) -> Tensor:
        features = self.mid(self.conv_in(latents))
        for level in reversed(self.up):
            features = level(features)
        return cast(Tensor, self.conv_out(F.silu(self.norm_out(features))))


class MaskGitTokenizer(Tokenizer):
    name = "maskgit"

    def __init__(
        self,
        *,
        hidden_channels: int,
        channel_mult: Sequence[int],
        num_res_blocks: int,
        num_embeddings: int,
        embedding_dim: int,
    ) -> None:
        super().__init__()
        self.vocab_size, self.stride = num_embeddings, 2 ** (len(channel_mult) - 1)
        widths = [hidden_channels * factor for factor in channel_mult]
        self.encoder = _encoder(hidden_channels, widths, num_res_blocks, embedding_dim)
        self.decoder = _Decoder(widths, num_res_blocks, embedding_dim)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(num_embeddings, embedding_dim)})

    def encode(self, pixels: Tensor) -> Tensor:
        latents = self.encoder(pixels.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1)
        return nearest(latents, self.quantize.get_parameter("embedding.weight"))

    def decode(self, codes: Tensor, size: int | None = None) -> Tensor:
        images: Tensor = self.decoder(self.quantize["embedding"](codes).permute(0, 3, 1, 2))
        return (255 * resized(images.float().clamp(0, 1), size)).clamp(0, 255).byte().permute(0, 2, 3, 1)


def maskgit_sizes(weights: Weights) -> dict[str, Any]:
    base, levels = weights.shape("encoder.conv_in.weight", 4)[0], range(weights.count("encoder.down"))
    codes, width = weights.shape("quantize.embedding.weight", 2)
    return {
        "hidden_channels": base,
        "channel_mult": [weights.shape(f"encoder.down.{i}.block.0.conv1.weight", 4)[0] // base for i in levels],
        "num_res_blocks": weights.count("encoder.mid"),
        "num_embeddings": codes,
        "embedding_dim": width,
    }
