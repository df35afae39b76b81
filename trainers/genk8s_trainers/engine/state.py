"""Everything that a checkpoint holds, as it was after the last finished step."""

import contextlib
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from genk8s_trainers.checkpoints.save import Position
from genk8s_trainers.checkpoints.shards import Groups, plan_shards
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import map_tensors
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.frozen import CHANGING, Frozen, frozen_parameters, quick_sum, saved_weights
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.updater import Updater, Updaters


class State:
    def __init__(
        self,
        layout: Layout,
        updaters: Updaters,
        ema: Ema,
        derived: Mapping[str, Tensor],
        frozen: Frozen | None = None,
    ) -> None:
        self.step = self.samples = 0
        self.layout, model = layout, layout.model
        self.frozen = dict(frozen or {})
        self._model, self._updaters, self._ema, self._derived = model, updaters, ema, dict(derived)
        self._lock = threading.Lock()
        self._is_whole = True
        self._weights = saved_weights(model, self.frozen)
        # A tied parameter is saved under each of its names.
        named = model.named_parameters(remove_duplicate=False)
        self._parameters = {
            name: parameter for name, parameter in named if parameter.requires_grad and name in self._weights
        }
        self._held_weights: dict[nn.Parameter, Tensor] = {}
        self._held_groups: dict[Updater, Groups] = {}
        # A forward pass may change a buffer before its step has finished. Checkpoints therefore read a copy, which is
        # updated only with the weights.
        self._copies: dict[str, Tensor] = {}
        persistent = saved_weights(model)
        self._keep_copies(name for name, _ in model.named_buffers() if name in persistent)
        self._keep_copies(self.changing)
        self._sums: dict[str, int] = {}

    @property
    def groups(self) -> Groups:
        """What a checkpoint holds. An optimiser may add or replace tensors, so this is put together each time."""
        weights = self._weights_with(self._held_weights)
        groups = {"model": weights, "optimizer": {}, "ema": self._ema.tensors, "derived": self._derived, "engine": {}}
        for updater in self._updaters:
            for name, tensors in (self._held_groups.get(updater) or updater.groups()).items():
                groups[name] |= tensors
        return groups

    @property
    def is_whole(self) -> bool:
        return self._is_whole

    @property
    def changing(self) -> list[str]:
        return [name for name, kind in self.frozen.items() if kind == CHANGING]

    @property
    def averaged(self) -> Groups:
        """What a snapshot holds: the model with the averages in place of its parameters."""
        return {"model": self._weights_with(self._held_weights | self._ema.by_parameter), "derived": self._derived}

    def check_can_be_saved(self) -> None:
        """A task's optimiser creates its state in its first step. If that cannot be stored, the user learns at once."""
        plan_shards(self.groups, 1)

    def position(self) -> Position:
        return Position(self.step, self.samples, dict(self.frozen), self._updaters.trouble_from)

    def hold(self, updater: Updater) -> None:
        """Copy what an update inside a step is about to change, so that a broken step leaves the one before whole."""
        with self._lock:
            self._held_groups[updater] = map_tensors(Tensor.clone, updater.groups())
            for parameter in updater.optimizer.parameters.values():
                self._held_weights.setdefault(parameter, parameter.detach().clone())

    @contextlib.contextmanager
    def advancing(self, samples: int) -> Iterator[None]:
        """The only place where a step may change what a checkpoint holds."""
        with self._lock:
            self._is_whole = False
            yield
            for name, copy in self._copies.items():
                copy.copy_(self._live(name))
            self._forget_held()
            self.step += 1
            self.samples += samples
            self._is_whole = True

    def freeze(self, seconds: float) -> bool:
        """Keep the state from ever advancing again, and say whether it is that of a finished step."""
        # A frozen parameter that has just begun to change has no copy yet, and may be partway through the next step.
        return self._lock.acquire(timeout=seconds) and self._is_whole and not self._changed_frozen()

    def roll_back(self) -> bool:
        """Undo what a broken step has changed, and say whether the state is then that of the last finished one."""
        with self._lock:
            if not self._is_whole or self._changed_frozen():
                return False
            for parameter, weights in self._held_weights.items():
                parameter.detach().copy_(weights)
            for updater, groups in self._held_groups.items():
                updater.put_back(groups)
            self._forget_held()
            self.reset_buffers()
            return True

    @contextlib.contextmanager
    def replacing(self, step: int, samples: int) -> Iterator[None]:
        """The block overwrites the tensors of `groups` with those of another step."""
        self.discard()
        yield
        self.reset_buffers()
        self._sums = self._sums_of(self._sums)
        self.step, self.samples, self._is_whole = step, samples, True

    def discard(self) -> None:
        """Note that the tensors are not, or no longer, those of the run's latest step."""
        with self._lock:
            self._is_whole = False

    def trust(self) -> None:
        """Take back a `discard` that was only a precaution."""
        with self._lock:
            self._is_whole = True

    def reset_buffers(self) -> None:
        for name, copy in self._copies.items():
            self._live(name).copy_(copy)

    @contextlib.contextmanager
    def dry_running(self, world: World) -> Iterator[None]:
        """Undo what forward passes inside the block do to buffers and frozen parameters."""
        frozen = frozen_parameters(self._model)
        unchanging = (name for name in frozen if name not in self._copies and name not in self._parameters)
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
        self.note_changing(names)
        return names

    def note_changing(self, names: list[str]) -> None:
        with self._lock:
            self._keep_copies(name for name in names if name not in self._copies)
            self.frozen |= dict.fromkeys(names, CHANGING)
            self._sums = {name: total for name, total in self._sums.items() if name not in self._copies}

    def _forget_held(self) -> None:
        # A hand-written optimiser may give a parameter new memory, by assigning to its `.data`.
        self._weights |= {name: parameter.detach() for name, parameter in self._parameters.items()}
        self._held_weights, self._held_groups = {}, {}

    def _keep_copies(self, names: Iterable[str]) -> None:
        copies = {name: self._live(name).clone() for name in names}
        self._copies |= copies
        self._weights |= copies

    def _weights_with(self, replacements: Mapping[nn.Parameter, Tensor]) -> dict[str, Tensor]:
        return self._weights | {name: replacements[p] for name, p in self._parameters.items() if p in replacements}

    def _changed_frozen(self) -> list[str]:
        return [name for name, total in self._sums_of(self._sums).items() if total != self._sums[name]]

    def _sums_of(self, names: Iterable[str]) -> dict[str, int]:
        sums = {name: quick_sum(self._live(name)) for name in names}
        return {name: int(total) for name, total in sums.items()}

    def _live(self, name: str) -> Tensor:
        # While a sharded model computes, its attributes are not this process's own rows.
        parts = self.layout.parts
        tensor: Tensor = parts[name] if name in parts else operator.attrgetter(name)(self._model)
        return tensor.detach()
