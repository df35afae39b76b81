"""The transformer's block, and the cache of keys and values that generation hands to it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.randar.config import ModelConfig
from genk8s_trainers.families.randar.rotary import rotate


class Cache:
    """The KV cache: every layer's rotated keys and values. Each generation has its own, so the model keeps no state."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._span = slice(0, 0)
        self.mask: Tensor | None = None

    def seek(self, start: int, length: int, device: torch.device) -> None:
        """Say which entries the next pass writes. Each of its tokens sees the entries up to its own."""
        self._span = slice(start, start + length)
        entries = torch.arange(start + length, device=device)
        self.mask = entries <= entries[start:, None] if start else None

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a pass's keys and values [batch, head, token, width], and return all that it may attend to."""
        if layer not in self._layers:
            shape = (*keys.shape[:2], self._capacity, keys.shape[3])
            self._layers[layer] = keys.new_empty(shape), values.new_empty(shape)
        all_keys, all_values = self._layers[layer]
        all_keys[:, :, self._span], all_values[:, :, self._span] = keys, values
        return all_keys[:, :, : self._span.stop], all_values[:, :, : self._span.stop]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.heads, self.kv_heads = config.n_head, config.n_kv_head or config.n_head
        self.head_dim = config.dim // config.n_head
        self.weight_dropout = config.attn_dropout_p
        self.wqkv = nn.Linear(config.dim, (self.heads + 2 * self.kv_heads) * self.head_dim, bias=False)
        self.wo = nn.Linear(config.dim, config.dim, bias=False)
        self.dropout = nn.Dropout(config.resid_dropout_p)

    def forward(self, tokens: Tensor, rotation: Tensor, cache: Cache | None) -> Tensor:
        projected = self.wqkv(tokens).unflatten(-1, (-1, self.head_dim))
        unrotated, values = projected.split([self.heads + self.kv_heads, self.kv_heads], dim=2)
        queries, keys = rotate(unrotated, rotation).split([self.heads, self.kv_heads], dim=2)
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        mask = None
        if cache is not None:
            keys, values = cache.update(self.layer, keys, values)
            mask = cache.mask
        mixed = F.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=mask,
            dropout_p=self.weight_dropout if self.training else 0.0,
            is_causal=mask is None,
            enable_gqa=self.kv_heads != self.heads,
        )
        joined: Tensor = self.dropout(self.wo(mixed.transpose(1, 2).flatten(2)))
        return joined


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = int(8 * config.dim // 3 * (config.ffn_dim_multiplier or 1))
        width += -width % config.multiple_of
        self.w1 = nn.Linear(config.dim, width, bias=False)
        self.w3 = nn.Linear(config.dim, width, bias=False)
        self.w2 = nn.Linear(width, config.dim, bias=False)
        self.dropout = nn.Dropout(config.ffn_dropout_p)

    def forward(self, tokens: Tensor) -> Tensor:
        result: Tensor = self.dropout(self.w2(F.silu(self.w1(tokens)) * self.w3(tokens)))
        return result


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.attention = Attention(config, layer)
        self.feed_forward = FeedForward(config)
        self.attention_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.ffn_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.drop_path = config.drop_path_rate * layer / max(1, config.n_layer - 1)

    def forward(self, tokens: Tensor, rotation: Tensor, cache: Cache | None = None) -> Tensor:
        tokens = tokens + self._maybe_drop(self.attention(self.attention_norm(tokens), rotation, cache))
        return tokens + self._maybe_drop(self.feed_forward(self.ffn_norm(tokens)))

    def _maybe_drop(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)
