"""From an image's tokens and its camera to three planes of features. The tensors have the original's names."""

import torch
from torch import Tensor, nn

from genk8s_trainers.families.mira.config import ModelConfig
from genk8s_trainers.networks.layers import named_sequential

_SOURCE_CAMERA_NUMBERS = 20
_NORM_EPS = 1e-6


class ModulatedNorm(nn.Module):
    """Adaptive layer norm (adaLN), whose scale and shift are computed from the camera's embedding."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.decoder_hidden_dim, _NORM_EPS)
        self.gamma_beta_mlp = nn.Sequential(
            nn.SiLU(), nn.Linear(config.camera_embed_dim, 2 * config.decoder_hidden_dim)
        )

    def forward(self, x: Tensor, camera: Tensor) -> Tensor:
        gamma, beta = self.gamma_beta_mlp(camera)[:, None].chunk(2, -1)
        return torch.addcmul(beta, self.norm(x), 1 + gamma)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, token_dim: int) -> None:
        super().__init__()
        width, heads = config.decoder_hidden_dim, config.num_heads
        self.modulated_norm_1 = ModulatedNorm(config)
        self.cross_attn = nn.MultiheadAttention(
            width, heads, bias=False, kdim=token_dim, vdim=token_dim, batch_first=True
        )
        self.modulated_norm_2 = ModulatedNorm(config)
        self.self_attn = nn.MultiheadAttention(width, heads, bias=False, batch_first=True)
        self.modulated_norm_3 = ModulatedNorm(config)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Dropout(config.dropout),
            nn.Linear(4 * width, width),
            nn.Dropout(config.dropout),
        )

    def forward(self, x: Tensor, tokens: Tensor, camera: Tensor) -> Tensor:
        # With need_weights=False, attention uses the fused kernel and never stores the full attention matrix.
        x = x + self.cross_attn(self.modulated_norm_1(x, camera), tokens, tokens, need_weights=False)[0]
        normed = self.modulated_norm_2(x, camera)
        x = x + self.self_attn(normed, normed, normed, need_weights=False)[0]
        return torch.add(x, self.mlp(self.modulated_norm_3(x, camera)))


class TriplaneDecoder(nn.Module):
    def __init__(self, config: ModelConfig, token_dim: int) -> None:
        super().__init__()
        width, self.side = config.decoder_hidden_dim, config.triplane_feat_res
        self.pos_embed = nn.Parameter(torch.randn(1, 3 * self.side**2, width) * width**-0.5)
        self.layers = nn.ModuleList(Layer(config, token_dim) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(width, _NORM_EPS)
        self.upsample = nn.ConvTranspose2d(width, config.triplane_dim, 2, 2)

    def forward(self, tokens: Tensor, camera: Tensor) -> Tensor:
        x = self.pos_embed.expand(len(tokens), -1, -1)
        for layer in self.layers:
            x = layer(x, tokens, camera)
        coarse = self.norm(x).reshape(3 * len(tokens), self.side, self.side, -1).permute(0, 3, 1, 2)
        return torch.unflatten(self.upsample(coarse), 0, (-1, 3))


class TriplaneTransformer(nn.Module):
    def __init__(self, config: ModelConfig, token_dim: int) -> None:
        super().__init__()
        width = config.camera_embed_dim
        mlp = nn.Sequential(nn.Linear(_SOURCE_CAMERA_NUMBERS, width), nn.SiLU(), nn.Linear(width, width))
        self.camera_embeddings = named_sequential(mlp=mlp)
        self.decoder = TriplaneDecoder(config, token_dim)

    def forward(self, tokens: Tensor, source_camera: Tensor) -> Tensor:
        """Return the planes, as [objects, 3, channels, side, side]."""
        planes: Tensor = self.decoder(tokens, self.camera_embeddings(source_camera))
        return planes
