"""Small tokenizers and images for the tests."""

import numpy as np
import torch
from PIL import Image

from genk8s_trainers.data.images.builtin import builtin_images
from genk8s_trainers.networks.tokenizers.llamagen import USAGE_BUFFER, LlamaGenTokenizer
from genk8s_trainers.networks.tokenizers.maskgit import MaskGitTokenizer


def save_tokenizer(path, kind="llamagen", seed=0, codes=32):
    """Untrained, of stride 2, in a file laid out as the published one."""
    torch.manual_seed(seed)
    if kind == "maskgit":
        sizes = {"hidden_channels": 32, "channel_mult": [1, 1], "num_res_blocks": 1, "embedding_dim": 4}
        tokenizer = MaskGitTokenizer(**sizes, num_embeddings=codes)
        torch.save(tokenizer.state_dict(), path)
    else:
        sizes = {"ch": 32, "encoder_ch_mult": [1, 1], "decoder_ch_mult": [1, 1], "z_channels": 8}
        tokenizer = LlamaGenTokenizer(**sizes, codebook_size=codes, codebook_embed_dim=4, codebook_l2_norm=True)
        torch.save({"model": tokenizer.state_dict() | {USAGE_BUFFER: torch.zeros(65536)}}, path)
    return tokenizer.eval().requires_grad_(False)


def save_stripes(folder, count=24):
    """In class folders. Returns the pixels in the order in which they are prepared."""
    stripes, saved = builtin_images("stripes"), {}
    for number, (pixels, label) in enumerate(zip(stripes.pixels[:count], stripes.labels, strict=False)):
        path = folder / stripes.class_names[label] / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        saved[path] = pixels
    return np.stack([saved[path] for path in sorted(saved)])
