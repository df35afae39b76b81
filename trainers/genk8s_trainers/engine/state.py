"""Everything that a checkpoint holds, as it was after the last finished step."""

import contextlib
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from genk8s_trainers.checkpoints.save import Position
from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.frozen import CHANGING, Frozen, frozen_parameters, quick_sum, saved_weights
from genk8s_trainers.engine.updater import Updater


class State:
    def __init__(
        self, model: nn.Module, updater: Updater, ema: Ema, derived: Mapping[str, Tensor], frozen: Frozen | None = None
    ) -> None:
        self.step = self.samples = 0
        self.frozen = dict(frozen or {})
        self._model, self._health = model, updater.health
        self._lock = threading.Lock()
        self._is_whole = True
        self.groups: Groups = {
            "model": saved_weights(model, self.frozen),
            "optimizer": updater.tensors(),
            "ema": ema.tensors,
            "derived": dict(derived),
            "engine": updater.counters | updater.health.tensors,
        }
        # A forward pass may change a buffer before its step has finished. Checkpoints therefore read a copy, which is
        # updated only with the weights.
        self._copies: dict[str, Tensor] = {}
        persistent = saved_weights(model)
        self._keep_copies(name for name, _ in model.named_buffers() if name in persistent)
        self._keep_copies(name for name, kind in self.frozen.items() if kind == CHANGING)
        self._sums: dict[str, int] = {}

    @property
    def averaged(self) -> Groups:
        """What a snapshot holds: the model with the averages in place of its parameters."""
        return {"model": self.groups["model"] | self.groups["ema"], "derived": self.groups["derived"]}

    def position(self) -> Position:
        return Position(self.step, self.samples, dict(self.frozen), self._health.trouble_from)

    @contextlib.contextmanager
    def advancing(self, samples: int) -> Iterator[None]:
        """The only place where the state may change."""
        with self._lock:
            self._is_whole = False
            yield
            for name, copy in self._copies.items():
                copy.copy_(self._live(name))
            self.step += 1
            self.samples += samples
            self._is_whole = True

    def freeze(self, seconds: float) -> bool:
        """Keep the state from ever advancing again, and say whether it is that of a finished step."""
        # A frozen parameter that has just begun to change has no copy yet, and may be partway through the next step.
        return self._lock.acquire(timeout=seconds) and self._is_whole and not self._changed_frozen()

    def reset_buffers(self) -> None:
        for name, copy in self._copies.items():
            self._live(name).copy_(copy)

    @contextlib.contextmanager
    def dry_running(self, world: World) -> Iterator[None]:
        """Undo what forward passes inside the block do to buffers and frozen parameters."""
        unchanging = (name for name in frozen_parameters(self._model) if name not in self._copies)
        before = {name: self._live(name).to("cpu", copy=True) for name in unchanging}
        self._sums = self._sums_of(before)
        yield
        for name in self.follow_changes(world):
            self._copies[name].copy_(before[name])
        self.reset_buffers()

    def follow_changes(self, world: World) -> list[str]:
        """Save from now on each frozen parameter that has changed, as a teacher's do. All ranks call it together."""
        if not self._sums:
            return []
        names = sorted({name for of_rank in world.gather(self._changed_frozen()) for name in of_rank})
        with self._lock:
            self._keep_copies(names)
            self.frozen |= dict.fromkeys(names, CHANGING)
            self._sums = {name: total for name, total in self._sums.items() if name not in self._copies}
        return names

    def _keep_copies(self, names: Iterable[str]) -> None:
        copies = {name: self._live(name).clone() for name in names}
        self._copies |= copies
        self.groups["model"] |= copies

    def _changed_frozen(self) -> list[str]:
        return [name for name, total in self._sums_of(self._sums).items() if total != self._sums[name]]

    def _sums_of(self, names: Iterable[str]) -> dict[str, int]:
        sums = {name: quick_sum(self._live(name)) for name in names}
        return {name: int(total) for name, total in sums.items()}

    def _live(self, name: str) -> Tensor:
        tensor: Tensor = operator.attrgetter(name)(self._model)
        return tensor.detach()
