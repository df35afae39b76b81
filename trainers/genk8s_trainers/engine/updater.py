"""From a gradient to new weights: clipping, the guards, the optimiser and the loss scale."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from genk8s_trainers.config import Config
from genk8s_trainers.engine.health import Health
from genk8s_trainers.engine.optimizers import build_optimizer

SKIP_REASONS = ("nonfinite", "spike")
_FIRST_LOSS_SCALE = 2.0**16
_LARGEST_LOSS_SCALE = 2.0**32
_UPDATES_TO_DOUBLE_SCALE = 2000


class Updater:
    """Every decision is made on the device from the reduced gradient, so all ranks agree and the host never waits."""

    def __init__(self, model: nn.Module, decays: Callable[[str, nn.Parameter], bool], config: Config) -> None:
        self._optim = config.optim
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        groups: dict[bool, list[nn.Parameter]] = {}
        for name, parameter in self._parameters.items():
            groups.setdefault(bool(decays(name, parameter)), []).append(parameter)
        self._optimizer = build_optimizer(
            [{"params": group, "weight_decay": config.optim.weight_decay * does} for does, group in groups.items()],
            config.optim,
        )
        device = next(iter(self._parameters.values())).device
        self.health = Health(device)
        self.counters = {f"skipped_{why}": torch.zeros((), dtype=torch.int64, device=device) for why in SKIP_REASONS}
        if config.train.precision == "fp16":
            self.counters["loss_scale"] = torch.tensor(_FIRST_LOSS_SCALE, device=device)
            self.counters["finite_updates"] = torch.zeros((), dtype=torch.int64, device=device)

    @property
    def loss_scale(self) -> Tensor | None:
        return self.counters.get("loss_scale")

    def tensors(self) -> dict[str, Tensor]:
        """The optimiser's state, named after the parameters, so that it does not depend on their grouping."""
        return {
            f"{name}.{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state[parameter].items()
            if isinstance(value, Tensor)
        }

    def skipped(self) -> dict[str, int]:
        return {reason: int(self.counters[f"skipped_{reason}"]) for reason in SKIP_REASONS}

    def divergence(self, step: int, is_end: bool = False) -> str | None:
        """Why the run counts as diverged after `step` updates, if it does."""
        # While the loss scale can still fall, a short series of overflows is only the search for it.
        is_searching = self.loss_scale is not None and self.loss_scale > 1
        return self.health.verdict(step, is_end and not is_searching)

    def apply(self, step: int, lr: float) -> Tensor:
        """Make update number `step`, counted from 0, unless a guard skips it. Returns the norm before clipping."""
        optim = self._optim
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        skip = nonfinite = ~norm.isfinite()
        self.counters["skipped_nonfinite"] += nonfinite
        if step >= optim.spike_after and (optim.spike_norm or optim.spike_ratio):
            if optim.spike_norm:
                skip = skip | (norm >= optim.spike_norm)
            if optim.spike_ratio:
                skip = skip | self.health.exceeds(norm, optim.spike_ratio)
            self.counters["skipped_spike"] += skip & ~nonfinite
        self.health.record(step, norm, skip, nonfinite)
        if optim.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters.values(), optim.clip_norm, norm, foreach=True)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if self._optimizer.defaults.get("fused"):
            self._optimizer.found_inf = skip.float()
            self._optimizer.step()
        elif not skip:
            self._optimizer.step()
        if self.loss_scale is not None:
            _adapt_loss_scale(self.loss_scale, self.counters["finite_updates"], nonfinite)
        return norm


def _adapt_loss_scale(scale: Tensor, finite_updates: Tensor, overflowed: Tensor) -> None:
    finite_updates.add_(1).masked_fill_(overflowed, 0)
    grows = finite_updates >= _UPDATES_TO_DOUBLE_SCALE
    finite_updates.masked_fill_(grows, 0)
    scale.mul_(torch.where(overflowed, 0.5, 1.0 + grows)).clamp_(1.0, _LARGEST_LOSS_SCALE)
