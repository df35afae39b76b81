"""LlamaGen's VQ tokenizer (Sun et al., arXiv:2406.06525). Its tensors have the original's names."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.layers import Residual, conv3x3, group_norm, named_sequential, upsample
from genk8s_trainers.networks.pixels import as_images
from genk8s_trainers.networks.tokenizers.base import Tokenizer, nearest, resized

FIRST_CONVOLUTION = "encoder.conv_in.weight"
USAGE_BUFFER = "quantize.codebook_used"
"""A buffer in the original's checkpoints that lists recently used codes. It does not affect the output."""
TRAINING_PARTS = ("discriminator.", "reseeder.")
"""The prefixes of the tensors in a `vq` run that only its training needs."""


class _Residual(Residual):
    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__(inputs, width, dropout, bias=True)
        self.nin_shortcut = nn.Conv2d(inputs, width, 1) if inputs != width else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.branch(features).add(self.nin_shortcut(features))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = group_norm(width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, features: Tensor) -> Tensor:
        normed = self.norm(features)
        # One head, [batch, 1, cell, width]; the fused kernels need the width to be contiguous.
        q, k, v = (layer(normed).flatten(2).mT.contiguous()[:, None] for layer in (self.q, self.k, self.v))
        return features.add(self.proj_out(F.scaled_dot_product_attention(q, k, v).mT.reshape(features.shape)))


class _Level(nn.Module):
    def __init__(self, inputs: int, width: int, blocks: int, dropout: float, attend: bool) -> None:
        super().__init__()
        self.res = nn.ModuleList(_Residual(width if block else inputs, width, dropout) for block in range(blocks))
        self.attn = nn.ModuleList(_Attention(width) if attend else nn.Identity() for _ in range(blocks))
        self.downsample: nn.Module = nn.Identity()
        self.upsample: nn.Module = nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        for residual, attention in zip(self.res, self.attn, strict=True):
            features = attention(residual(features))
        return cast(Tensor, self.upsample(self.downsample(features)))


def _middle(width: int, dropout: float) -> nn.Module:
    return nn.Sequential(_Residual(width, width, dropout), _Attention(width), _Residual(width, width, dropout))


def _levels(first: int, widths: Sequence[int], blocks: int, dropout: float, coarsest: int) -> list[_Level]:
    """Only the coarsest level has attention. `first` is the width of the first level's input."""
    sizes = itertools.pairwise([first, *widths])
    return [_Level(*pair, blocks, dropout, attend=index == coarsest) for index, pair in enumerate(sizes)]


def _head(width: int, outputs: int) -> dict[str, nn.Module]:
    return {"norm_out": group_norm(width), "activation": nn.SiLU(), "conv_out": conv3x3(width, outputs)}


def _encoder(base: int, widths: Sequence[int], z_channels: int, dropout: float) -> nn.Module:
    conv_in, levels = conv3x3(3, base), _levels(base, widths, 2, dropout, coarsest=len(widths) - 1)
    for level, width in zip(levels[:-1], widths, strict=False):
        level.downsample = named_sequential(pad=nn.ZeroPad2d((0, 1, 0, 1)), conv=nn.Conv2d(width, width, 3, stride=2))
    blocks, mid = nn.Sequential(*levels), _middle(widths[-1], dropout)
    return named_sequential(conv_in=conv_in, conv_blocks=blocks, mid=mid, **_head(widths[-1], z_channels))


def _decoder(widths: Sequence[int], z_channels: int, dropout: float) -> nn.Module:
    """`widths` are in running order, from the coarsest level."""
    conv_in, mid = conv3x3(z_channels, widths[0]), _middle(widths[0], dropout)
    levels = _levels(widths[0], widths, 3, dropout, coarsest=0)
    for level, width in zip(levels[:-1], widths, strict=False):
        level.upsample = upsample(width)
    return named_sequential(conv_in=conv_in, mid=mid, conv_blocks=nn.Sequential(*levels), **_head(widths[-1], 3))


class LlamaGenTokenizer(Tokenizer):
    name = "llamagen"

    def __init__(
        self,
        *,
        ch: int,
        encoder_ch_mult: Sequence[int],
        decoder_ch_mult: Sequence[int],
        z_channels: int,
        codebook_size: int,
        codebook_embed_dim: int,
        codebook_l2_norm: bool,
        dropout_p: float = 0.0,
    ) -> None:
        super().__init__()
        self.vocab_size, self.stride = codebook_size, 2 ** (len(encoder_ch_mult) - 1)
        self.l2_norm = codebook_l2_norm
        self.encoder = _encoder(ch, [ch * factor for factor in encoder_ch_mult], z_channels, dropout_p)
        self.decoder = _decoder([ch * factor for factor in reversed(decoder_ch_mult)], z_channels, dropout_p)
        first = self._normalise(torch.empty(codebook_size, codebook_embed_dim).uniform_(-1, 1) / codebook_size)
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding.from_pretrained(first, freeze=False)})
        self.quant_conv = nn.Conv2d(z_channels, codebook_embed_dim, 1)
        self.post_quant_conv = nn.Conv2d(codebook_embed_dim, z_channels, 1)

    @staticmethod
    def as_pixels(images: Tensor) -> Tensor:
        return (127.5 * images.float() + 128).clamp(0, 255).byte().permute(0, 2, 3, 1)

    @property
    def raw_codebook(self) -> Tensor:
        weight: Tensor = cast(nn.Embedding, self.quantize["embedding"]).weight
        return weight

    def codebook(self) -> Tensor:
        return self._normalise(self.raw_codebook)

    def to_latents(self, images: Tensor) -> Tensor:
        """Encode images to float32 latents [batch, row, column, codebook width], before quantisation."""
        return self._normalise(self.quant_conv(self.encoder(images)).permute(0, 2, 3, 1).float())

    def from_latents(self, latents: Tensor) -> Tensor:
        return cast(Tensor, self.decoder(self.post_quant_conv(latents.permute(0, 3, 1, 2))))

    def encode(self, pixels: Tensor) -> Tensor:
        return nearest(self.to_latents(as_images(pixels)), self.codebook())

    def decode(self, codes: Tensor, size: int | None = None) -> Tensor:
        return self.as_pixels(resized(self.from_latents(self.codebook()[codes]), size))

    def _normalise(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1) if self.l2_norm else vectors


def tokenizer_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tokenizer's own tensors, without the usage buffer and the parts for training."""
    return {name: t for name, t in tensors.items() if not name.startswith((USAGE_BUFFER, *TRAINING_PARTS))}


def llamagen_sizes(weights: Weights) -> dict[str, Any]:
    weights = weights.around(FIRST_CONVOLUTION)
    base, levels = weights.shape(FIRST_CONVOLUTION, 4)[0], range(weights.count("encoder.conv_blocks"))
    encoder, decoder = (
        [weights.shape(f"{half}.conv_blocks.{level}.res.0.conv1.weight", 4)[0] // base for level in levels]
        for half in ("encoder", "decoder")
    )
    codes, width = weights.shape("quantize.embedding.weight", 2)
    return {
        "ch": base,
        "encoder_ch_mult": encoder,
        "decoder_ch_mult": decoder[::-1],
        "z_channels": weights.shape("quant_conv.weight", 4)[1],
        "codebook_size": codes,
        "codebook_embed_dim": width,
    }
