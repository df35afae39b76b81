"""From a gradient to new weights: clipping, the guards, the optimiser and the loss scale, for each phase of a step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.config import Config
from genk8s_trainers.engine.health import Health
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.optimizers import ConfiguredOptimizer
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.task_optimizers import TaskOptimizers, optimizers_of, parameters_by_phase

SKIP_REASONS = ("nonfinite", "spike")
_FIRST_LOSS_SCALE = 2.0**16
_LARGEST_LOSS_SCALE = 2.0**32
_UPDATES_TO_DOUBLE_SCALE = 2000


class Updater:
    """Updates one phase's parameters. It decides on the device from the reduced gradient, so all ranks agree."""

    def __init__(
        self, optimizer: ConfiguredOptimizer | TaskOptimizers, config: Config, layout: Layout, phase: str | None = None
    ) -> None:
        self.optimizer, self.phase, self._config, self._layout = optimizer, phase, config, layout
        self._device = device = next(iter(optimizer.parameters.values())).device
        self.health = Health(device)
        self._counters = {f"skipped_{why}": torch.zeros((), dtype=torch.int64, device=device) for why in SKIP_REASONS}
        if config.train.precision == "fp16":
            self._counters["loss_scale"] = torch.tensor(_FIRST_LOSS_SCALE, device=device)
            self._counters["finite_updates"] = torch.zeros((), dtype=torch.int64, device=device)

    @property
    def loss_scale(self) -> Tensor | None:
        return self._counters.get("loss_scale")

    def groups(self) -> Groups:
        """Its part of a checkpoint."""
        prefix = f"{self.phase}/" if self.phase else ""
        engine = {prefix + name: tensor for name, tensor in (self._counters | self.health.tensors).items()}
        return {"optimizer": self.optimizer.tensors(), "engine": engine}

    def put_back(self, groups: Groups) -> None:
        """Return to a copy of `groups`."""
        targets = self.groups()
        if isinstance(self.optimizer, TaskOptimizers):
            self.optimizer.restore(groups["optimizer"], "the last finished step")
            del targets["optimizer"]
        for group, tensors in targets.items():
            for name, tensor in tensors.items():
                tensor.copy_(groups[group][name])

    def skipped(self) -> dict[str, int]:
        return {reason: int(self._counters[f"skipped_{reason}"]) for reason in SKIP_REASONS}

    def divergence(self, step: int, is_end: bool = False) -> str | None:
        """Why the run counts as diverged after `step` updates, if it does."""
        # While the loss scale can still fall, a short series of overflows is only the search for it.
        is_searching = self.loss_scale is not None and self.loss_scale > 1
        reason = self.health.verdict(step, is_end and not is_searching)
        return reason and (f"{reason} in the phase {self.phase}" if self.phase else reason)

    def apply(self, step: int, lr_factor: float, closure: Callable[[], float] | None = None) -> Tensor:
        """Make update number `step`, counted from 0, unless a guard skips it. Returns the norm before clipping.

        `closure` computes the gradient again and returns the loss, for an optimiser that asks for that.
        """
        optim, parameters = self._config.optim, self.optimizer.parameters.values()
        if not (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]):
            return torch.zeros((), device=self._device)
        norm = self._layout.norm_of(gradients)
        skip = nonfinite = ~norm.isfinite()
        self._counters["skipped_nonfinite"] += nonfinite
        if step >= optim.spike_after and (optim.spike_norm or optim.spike_ratio):
            if optim.spike_norm:
                skip = skip | (norm >= optim.spike_norm)
            if optim.spike_ratio:
                skip = skip | self.health.exceeds(norm, optim.spike_ratio)
            self._counters["skipped_spike"] += skip & ~nonfinite
        self.health.record(step, norm, skip, nonfinite)
        if optim.clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, optim.clip_norm, norm, foreach=True)
        # An optimiser that adds noise or rounds at random must do so alike on all ranks.
        seed_all(self._config.train.seed, "update", step, self.phase or "")
        self.optimizer.step(lr_factor, skip, closure)
        self._layout.note_update()
        if self.loss_scale is not None:
            _adapt_loss_scale(self.loss_scale, self._counters["finite_updates"], nonfinite)
        return norm


class Updaters:
    """The updaters of all phases, in their order. Most tasks have one."""

    def __init__(self, task: Task[Any], layout: Layout) -> None:
        config, model, self._own = task.config, layout.model, optimizers_of(task, layout.model)
        # A fused kernel rounds a tensor's last numbers otherwise than the rest, so its result depends on the cut.
        may_fuse = not (config.train.shard and config.train.exact)
        optimizers: Mapping[str | None, ConfiguredOptimizer | TaskOptimizers] = self._own or {
            phase: ConfiguredOptimizer(parameters, task.decays, config.optim, may_fuse)
            for phase, parameters in parameters_by_phase(task, model).items()
        }
        self._all = [Updater(optimizer, config, layout, phase) for phase, optimizer in optimizers.items()]
        self.phases = {updater.phase: list(updater.optimizer.parameters.values()) for updater in self._all}

    def __iter__(self) -> Iterator[Updater]:
        return iter(self._all)

    @property
    def are_the_tasks_own(self) -> bool:
        """If so, their state does not exist until they step, so a checkpoint's is handed to `restore`."""
        return bool(self._own)

    @property
    def trouble_from(self) -> int | None:
        """Where the trouble that still goes on began, in any phase; or else where the latest did."""
        starts = {updater: step for updater in self if (step := updater.health.trouble_from) is not None}
        lasting = [step for updater, step in starts.items() if not updater.health.is_calm]
        return min(lasting, default=max(starts.values(), default=None))

    def tensors(self) -> dict[str, Tensor]:
        """The state of all their optimisers."""
        return {name: tensor for updater in self for name, tensor in updater.optimizer.tensors().items()}

    def restore(self, tensors: Mapping[str, Tensor], source: str) -> None:
        for optimizers in self._own.values():
            optimizers.restore(tensors, source)

    def skipped(self) -> dict[str, int]:
        counts = [updater.skipped() for updater in self]
        return {reason: sum(count[reason] for count in counts) for reason in SKIP_REASONS}

    def divergence(self, step: int, is_end: bool = False) -> str | None:
        return next(filter(None, (updater.divergence(step, is_end) for updater in self)), None)


def _adapt_loss_scale(scale: Tensor, finite_updates: Tensor, overflowed: Tensor) -> None:
    finite_updates.add_(1).masked_fill_(overflowed, 0)
    grows = finite_updates >= _UPDATES_TO_DOUBLE_SCALE
    finite_updates.masked_fill_(grows, 0)
    scale.mul_(torch.where(overflowed, 0.5, 1.0 + grows)).clamp_(1.0, _LARGEST_LOSS_SCALE)
