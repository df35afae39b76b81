"""Re-seeding: a code that has fallen out of use moves to a vector that the encoder has just given.

All of its state is in buffers, which the engine saves and keeps equal on all ranks. So exact mode holds.
"""

import torch
from torch import Tensor, nn

_CODES_A_STEP = 64


class Reseeder(nn.Module):
    idle: Tensor
    """For each code, how many cells have been seen since one last took it."""
    seeds: Tensor

    def __init__(self, codebook: Tensor, patience: float) -> None:
        super().__init__()
        # Counting cells, and not steps, gives the limit one meaning at any batch, grid and number of ranks.
        self._limit = patience * len(codebook)
        self.register_buffer("idle", torch.zeros(len(codebook), dtype=torch.int64))
        self.register_buffer("seeds", codebook.new_zeros(_CODES_A_STEP, codebook.shape[1]))

    @torch.no_grad()
    def observe(self, latents: Tensor, codes: Tensor) -> None:
        """`latents` are [cells, width], and `codes` what they were quantised to."""
        self.idle.add_(len(codes)).index_fill_(0, codes, 0)
        drawn = latents[torch.randint(len(latents), (_CODES_A_STEP,), device=latents.device)]
        # An overflow in half precision only skips its update, so it must not reach the codebook this way.
        self.seeds.copy_(drawn.where(drawn.isfinite().all(), self.seeds))

    @torch.no_grad()
    def reseed(self, codebook: Tensor) -> None:
        """Masks do the choosing, so that the host never waits for the device."""
        is_dead = self.idle > self._limit
        turns = is_dead.cumsum(0) - 1
        is_moved = is_dead & (turns < _CODES_A_STEP)
        codebook.copy_(torch.where(is_moved[:, None], self.seeds[turns % _CODES_A_STEP], codebook))
        self.idle.masked_fill_(is_moved, 0)
