"""The transformer. Its tensors have the original's names.

An order lists the cells of the grid; slot i holds cell order[i]. The model reads [class, P0, X0, P1, X1, ...], where Pi
names slot i's cell and Xi is its code, and predicts Xi at Pi. A model for captions has several tokens in place of the
class, and its `labels` are rows of the text encoder's token numbers.
"""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from genk8s_trainers.families.randar.blocks import Block, Cache
from genk8s_trainers.families.randar.config import ModelConfig, TextConfig
from genk8s_trainers.families.randar.loss import linear_cross_entropy
from genk8s_trainers.families.randar.rotary import rotate, rotation_table
from genk8s_trainers.families.randar.text import NO_TOKEN, CaptionPrefix


def shuffled(batch: int, length: int, device: torch.device) -> Tensor:
    """A random permutation for each sample."""
    return torch.rand(batch, length, device=device).argsort(dim=1, stable=True)


class Transformer(nn.Module):
    rotations: Tensor

    def __init__(self, config: ModelConfig, text: TextConfig | None = None) -> None:
        super().__init__()
        assert config.vocab_size and config.block_size and config.num_classes, "the task fills these in from the data"
        self.config = config
        self.side = math.isqrt(config.block_size)
        self.head_dim = config.dim // config.n_head
        self.null_class = None if config.class_dropout_prob == 0 else NO_TOKEN if text else config.num_classes
        self.prefix_length = text.prefix if text else 1

        self.pos_instruct_embeddings = nn.Parameter(torch.empty(1, config.dim))
        if text is None:
            classes = config.num_classes + (self.null_class is not None)
            self.cls_embedding = nn.ModuleDict({"embedding_table": nn.Embedding(classes, config.dim)})
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.dim)
        self.tok_dropout = nn.Dropout(config.token_dropout_p)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.output = nn.Linear(config.dim, config.vocab_size, bias=False)
        self.register_buffer("rotations", rotation_table(self.side, self.head_dim, config.rope_base), persistent=False)

        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=config.initializer_range)
        nn.init.zeros_(self.output.weight)
        self.caption_prefix = CaptionPrefix(text, config) if text else None

    def forward(self, codes: Tensor, labels: Tensor, order: Tensor | None = None) -> Tensor:
        """The mean loss on `codes`, [batch, cells] in raster order."""
        if order is None:
            order = self.draw_order(len(codes))
        if self.training and self.null_class is not None:
            dropped = torch.rand(len(labels), device=labels.device) < self.config.class_dropout_prob
            labels = labels.masked_fill(dropped if labels.ndim == 1 else dropped[:, None], self.null_class)
        targets = codes.gather(1, order)
        return linear_cross_entropy(self.predict(targets, labels, order), self.output.weight, targets)

    def likeliest(self, codes: Tensor, labels: Tensor, order: Tensor) -> Tensor:
        """Each cell's likeliest code, given the true ones before it in the order. In raster order, like `codes`."""
        best = self.output(self.predict(codes.gather(1, order), labels, order)).argmax(-1)
        return torch.empty_like(best).scatter_(1, order, best)

    def draw_order(self, batch: int) -> Tensor:
        cells, device = self.side**2, self.rotations.device
        if self.config.position_order == "raster":
            return torch.arange(cells, device=device).expand(batch, -1)
        return shuffled(batch, cells, device)

    def predict(self, slot_codes: Tensor, labels: Tensor, order: Tensor) -> Tensor:
        """Return the features from which `output` computes each slot's logits, given the true codes before it."""
        tokens, rotation = self.embed(labels, self.rotations[order], self.tok_dropout(self.tok_embeddings(slot_codes)))
        # Nothing is predicted from the last code.
        features: Tensor = self.norm(self.transform(tokens[:, :-1], rotation[:, :-1])[:, self.prefix_length :: 2])
        return features

    def embed(self, labels: Tensor | None, slot_rotation: Tensor, contents: Tensor) -> tuple[Tensor, Tensor]:
        """Build the input sequence and its rotations.

        It holds the class or the caption if `labels` are given, a (P, X) pair for each known code, and then P for
        the other slots.
        """
        known = contents.shape[1]
        instruction = self.pos_instruct_embeddings.view(1, 1, -1, self.head_dim)
        instructions = rotate(instruction, slot_rotation).flatten(2)
        tokens = [torch.stack([instructions[:, :known], contents], dim=2).flatten(1, 2), instructions[:, known:]]
        rotation = [slot_rotation[:, :known].repeat_interleave(2, dim=1), slot_rotation[:, known:]]
        if labels is not None and self.caption_prefix is not None:
            tokens.insert(0, self.caption_prefix(labels))
            # The first cell's rotation is the identity.
            rotation.insert(0, self.rotations[0].expand(len(labels), self.prefix_length, -1, -1))
        elif labels is not None:
            tokens.insert(0, self.cls_embedding["embedding_table"](labels)[:, None])
            # Zero, not the identity: the released weights were trained with a class token that has no query or key.
            rotation.insert(0, torch.zeros_like(slot_rotation[:, :1]))
        return torch.cat(tokens, dim=1), torch.cat(rotation, dim=1)

    def transform(self, tokens: Tensor, rotation: Tensor, cache: Cache | None = None) -> Tensor:
        for layer in self.layers:
            if self.training and self.config.grad_checkpointing:
                tokens = checkpoint(layer, tokens, rotation, use_reentrant=False)
            else:
                tokens = layer(tokens, rotation, cache)
        return tokens
