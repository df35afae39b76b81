"""Captions as the model's condition: from text to token numbers, and from those to the transformer's first tokens."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.config import ModelConfig, TextConfig
from genk8s_trainers.networks.pretrained import Pretrained
from genk8s_trainers.utils.json_tensors import from_json_tensor, to_json_tensor

log = logging.getLogger(__name__)

NO_TOKEN = -1
"""Pads a row of token numbers. A row of nothing else is the null caption, which guidance compares with."""
KEPT_CAPTIONS = 16

_FORMAT = 1
_ADVICE = "Set text.encoder to a text encoder's hub name, folder or s3:// URL, such as google/flan-t5-small."
_LONGEST_TOKEN = 64


def _source(config: TextConfig) -> Pretrained:
    assert config.encoder
    return Pretrained(config.encoder, _ADVICE)


@dataclasses.dataclass
class CaptionTokenizer:
    config: TextConfig
    has_one_length: bool = False
    """Compiled code wants every batch in one shape. Otherwise rows are as long as the batch's longest."""

    @functools.cached_property
    def _tokenizer(self) -> Any:
        source = _source(self.config)
        tokenizer = source.tokenizer()
        tokenizer.no_padding()
        # Some encoders with learned positions keep the first two for padding.
        positions = getattr(source.config, "max_position_embeddings", None)
        tokenizer.enable_truncation(min(self.config.max_tokens, positions - 2) if positions else self.config.max_tokens)
        return tokenizer

    def __call__(self, captions: Sequence[str]) -> Tensor:
        rows: list[list[int]] = [self._encoded(caption).ids if caption.strip() else [] for caption in captions]
        length = self._tokenizer.truncation["max_length"] if self.has_one_length else max(1, *map(len, rows))
        return torch.tensor([row + [NO_TOKEN] * (length - len(row)) for row in rows])

    def texts(self, tokens: Tensor) -> list[str]:
        """The captions as the encoder gets them."""
        return [self._tokenizer.decode([token for token in row if token != NO_TOKEN]) for row in tokens.tolist()]

    def is_cut(self, caption: str) -> bool:
        return bool(self._encoded(caption).overflowing)

    def unknown_share(self, captions: Sequence[str]) -> float:
        """The share of the letters for which the encoder has no token, as T5 has none for Chinese."""
        unknown, lengths = {self._tokenizer.token_to_id(name) for name in ("<unk>", "[UNK]")}, [0, 0]
        for encoded in map(self._encoded, captions):
            for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
                lengths[token in unknown] += end - start
        return lengths[True] / max(1, sum(lengths))

    def check(self, captions: Sequence[str]) -> None:
        """Judge a sample of the training captions."""
        if (share := self.unknown_share(captions)) > 0.5:
            raise UserError(
                f"{self.config.encoder} cannot read {share:.0%} of the captions' letters, so the model would not learn "
                "from them. Set text.encoder to a model of their language."
            )
        if cut := sum(map(self.is_cut, captions)):
            log.warning("About %.0f%% of the captions are cut at text.max_tokens.", 100 * cut / len(captions))

    def _encoded(self, caption: str) -> Any:
        # A stray book among the captions must not hold up its batch.
        return self._tokenizer.encode(caption.strip()[: _LONGEST_TOKEN * self.config.max_tokens])


class CaptionPrefix(nn.Module):
    """Learned queries attend to the frozen encoder's states. So a caption of any length costs the same few tokens."""

    def __init__(self, text: TextConfig, model: ModelConfig) -> None:
        super().__init__()
        source = _source(text)
        self.encoder, self.heads = source.text_encoder(), model.n_head
        self.keys_and_values = nn.Linear(source.config.hidden_size, 2 * model.dim, bias=False)
        self.queries = nn.Parameter(torch.randn(text.prefix, model.dim))
        # Each query can always attend to this entry. In the null caption it is the only one.
        self.null = nn.Parameter(torch.zeros(1, 2 * model.dim))
        self.output = nn.Linear(model.dim, model.dim, bias=False)
        self.slots = nn.Parameter(model.initializer_range * torch.randn(text.prefix, model.dim))
        nn.init.normal_(self.output.weight, std=model.initializer_range)

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, token] to [batch, prefix, dim]."""
        is_given = tokens != NO_TOKEN
        # T5 overflows in float16, and some encoders give NaN for a row with nothing to attend to.
        with torch.autocast(tokens.device.type, enabled=False):
            seen = F.pad(is_given[:, 1:], (1, 0), value=True)
            states = self.encoder(input_ids=tokens.clamp(min=0), attention_mask=seen).last_hidden_state
        entries = self.keys_and_values(F.layer_norm(states, states.shape[-1:]))
        entries = torch.cat([self.null.to(entries.dtype).expand(len(tokens), 1, -1), entries], 1)
        parts = self.queries.to(entries.dtype).expand(len(tokens), -1, -1), *entries.chunk(2, -1)
        queries, keys, values = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mask = F.pad(is_given, (1, 0), value=True)[:, None, None]
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
        prefix: Tensor = self.slots + self.output(mixed.transpose(1, 2).flatten(2))
        return prefix


@dataclasses.dataclass
class KeptCaptions:
    """A few of the data's captions. Every checkpoint carries them, so that `sample` has something to draw."""

    captions: list[str]

    def as_derived(self) -> dict[str, Tensor]:
        return {"captions": to_json_tensor(self, _FORMAT)}

    @classmethod
    def of(cls, derived: Mapping[str, Tensor]) -> "KeptCaptions":
        return cls(**from_json_tensor(derived["captions"], _FORMAT)) if "captions" in derived else cls([])


def lines_of(caption: str) -> list[str]:
    """An image's captions. One that has none counts as the null caption."""
    return [line for line in caption.split("\n") if line.strip()] or [""]


def no_captions(location: object) -> UserError:
    return UserError(
        f"The images of {location} have no captions, which text.encoder needs. "
        "Put a .txt beside each, or name their column with data.caption_column."
    )
