"""A tiny untrained T5 in the layout of a hub model. It stands in where the real one would only cost time."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[UNK]", "red", "green", "blue", "yellow", "rows", "columns", "checks", "blocks"]


def write_text_encoder(folder):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
    transformers.T5EncoderModel(transformers.T5Config(**sizes)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    return f"text.encoder={folder}"
