"""Randomness that depends only on where in the run it is drawn."""

import hashlib
import random

import numpy as np
import torch


def seed_of(*keys: int | str) -> int:
    """A 63-bit seed that differs for every sequence of keys."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def seed_all(*keys: int | str) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    seed_cpu(seed := seed_of(*keys))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_cpu(seed: int) -> None:
    # torch.manual_seed also visits every kind of accelerator, which is too slow for each sample.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
