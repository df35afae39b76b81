"""Whether a run still learns. The evidence stays on the device and in the checkpoint, so all ranks judge alike."""

import torch
from torch import Tensor

WINDOW = 50
CHECK_EVERY = 20
"""Judging makes the host wait for the device, so it is not done at every step."""
_MOST_SKIPPED = 45
_SKIPPED_AT_THE_END = 10
_OUTSIZED = 10.0
"""A norm this many times the usual one is a sign of trouble, even if no guard skips its update."""
_CALM_UPDATES = 25
"""This many sound updates in a row end a spell of trouble."""


class Health:
    def __init__(self, device: torch.device) -> None:
        self.usual_norm = torch.zeros((), device=device)
        self._skipped = torch.zeros(WINDOW, dtype=torch.bool, device=device)
        self._calm = torch.full((), _CALM_UPDATES, device=device)
        self._trouble_from = torch.full((), -1, device=device)
        self.tensors = {
            "usual_norm": self.usual_norm,
            "recent_skips": self._skipped,
            "calm_updates": self._calm,
            "trouble_from": self._trouble_from,
        }

    @property
    def trouble_from(self) -> int | None:
        step = int(self._trouble_from)
        return step if step >= 0 else None

    @property
    def is_calm(self) -> bool:
        return int(self._calm) >= _CALM_UPDATES

    def exceeds(self, norm: Tensor, ratio: float) -> Tensor:
        return (norm > ratio * self.usual_norm) & (self.usual_norm > 0)

    def record(self, step: int, norm: Tensor, is_skipped: Tensor, is_nonfinite: Tensor) -> None:
        is_troubled = is_skipped | self.exceeds(norm, _OUTSIZED)
        self._skipped[step % WINDOW] = is_skipped
        self._trouble_from.masked_fill_(is_troubled & (self._calm >= _CALM_UPDATES), step)
        self._calm.add_(1).masked_fill_(is_troubled, 0)
        # A spike counts as twice the usual norm at most. So it barely moves it, and a lasting rise is still followed.
        usual, norm = self.usual_norm, norm.float()
        moved = usual.lerp(norm.minimum(2 * usual), 1 / min(step + 1, WINDOW))
        usual.copy_(usual.where(is_nonfinite, moved.where(usual > 0, norm)))

    def verdict(self, step: int, is_end: bool = False) -> str | None:
        """Why the run counts as diverged after `step` updates, if it does. At its end a shorter series is enough."""
        newest_first = self._skipped.roll(-step).flip(0).tolist()
        if (count := sum(newest_first)) >= _MOST_SKIPPED:
            return f"{count} of its last {min(step, WINDOW)} updates were skipped"
        in_a_row = newest_first.index(False)
        if is_end and in_a_row >= min(step, _SKIPPED_AT_THE_END) > 0:
            return f"its last {in_a_row} updates were skipped"
        return None

    def suspect(self, step: int) -> None:
        """The settings or the code change after this step. If trouble follows soon, this is the step to go back to."""
        self._trouble_from.fill_(step + 1)
        self._calm.zero_()

    def forget_skips(self) -> None:
        self._skipped.zero_()
