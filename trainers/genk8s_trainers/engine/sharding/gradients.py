"""A sharded model's gradient. FSDP sums it over the node, and the usual reducers then sum each part over the nodes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.transport import Pending
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import Scalars
from genk8s_trainers.engine.compiling import compiled_for_job
from genk8s_trainers.engine.gradients import Gradients, Pass, Phases, Share, forward
from genk8s_trainers.engine.reducers import Checksum, ExactReducer, Reducer
from genk8s_trainers.engine.sharding.layout import ShardedLayout
from genk8s_trainers.monitoring.phase_clock import Phase


class _SummedIntegers(ExactReducer):
    """Takes integers that the node has summed, because FSDP itself would add the passes up as floats."""

    def begin(self, world: World, loss_scale: Tensor | None, checksum: Checksum | None = None) -> None:
        super().begin(world, loss_scale, checksum)
        self.sums: dict[nn.Parameter, Tensor] = {}
        self.is_bad = torch.zeros((), dtype=torch.bool, device=world.device)

    def as_integers(self, gradient: Tensor) -> Tensor:
        values = gradient.to(torch.float32, copy=True)
        self.is_bad |= self._scale(values)
        return values.long()

    def add(self, parameter: nn.Parameter, integers: Tensor) -> None:
        self.sums[parameter] = self.sums[parameter].add_(integers) if parameter in self.sums else integers

    def _take(self, number: int, tail: int) -> Tensor:
        bucket = self._buckets[number]
        self._flats.append(flat := self.is_bad.new_zeros(bucket.size + 1 + tail, dtype=torch.int64))
        for parameter, view in zip(bucket.parameters, bucket.views(flat), strict=True):
            if parameter in self.sums:
                view.copy_(self.sums.pop(parameter))
                self._used.add(parameter)
        flat[bucket.size] = self.is_bad
        return flat


class _IntegerReduceScatter(DefaultReduceScatter):
    """FSDP's own output is left unwritten. Its views only tell where each parameter's sums lie in `sums`."""

    reducer: _SummedIntegers | None = None
    sums: Tensor

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        if self.reducer:
            input_tensor = self.reducer.as_integers(input_tensor)
            self.sums = output_tensor = input_tensor.new_empty(output_tensor.shape)
        return super().__call__(output_tensor, input_tensor, group, op, async_op)


class ShardedGradients(Gradients):
    _exact_reducer = _SummedIntegers

    def __init__(self, layout: ShardedLayout, train: TrainConfig, phases: Phases, world_sizes: Sequence[int]) -> None:
        self._fsdp, self._node = layout.fsdp, layout.node
        super().__init__(layout.model, train, phases, world_sizes)
        self._scatter = _IntegerReduceScatter()
        with self._fsdp.active():
            for unit in self._fsdp.units if train.exact else ():
                unit.set_custom_reduce_scatter(self._scatter)

    @contextlib.contextmanager
    def trying(self, phase: str | None) -> Iterator[None]:
        self._node.agree_to_go_on()
        self._fsdp.is_trial, self._fsdp.used, self._scatter.reducer = True, set(), None
        self._fsdp.on_gradient = lambda own, rows: _accumulate(own, rows) if own in self._fsdp.used else None
        with super().trying(phase), self._fsdp.active():
            yield
        self._fsdp.is_trial = False

    def forward_eagerly(self, batch: Any, device: torch.device, phase: str | None) -> Scalars:
        # Autocast's cache would keep a copy of every weight until the pass ends.
        return self._fsdp.run(
            lambda: forward(self._model, batch, self._train.precision, device, phase, may_cache=False)
        )

    def _compile(self, world_sizes: Sequence[int]) -> None:
        """Each unit is compiled by itself, between FSDP's collectives."""
        units = self._fsdp.units[:-1] or [self._model]
        self._compiled_units = {
            unit: compiled_for_job(unit.forward, self._train, world_sizes, may_cut=False) for unit in units
        }

    def _forward(self, batch: Any, device: torch.device, phase: str | None) -> Scalars:
        with contextlib.ExitStack() as stack:
            for unit, function in self._compiled_units.items() if self._train.compile else ():
                stack.callback(_set_forward, unit, vars(unit).get("forward"))
                _set_forward(unit, function)
            return self.forward_eagerly(batch, device, phase)

    def _sum_passes(
        self, share: Share, passes: list[Pass], reducer: Reducer, flags: Callable[[], Sequence[bool]]
    ) -> tuple[Sequence[bool], list[Pending]]:
        integers = self._scatter.reducer = reducer if isinstance(reducer, _SummedIntegers) else None
        self._fsdp.used, self._fsdp.on_gradient = set(), self._add_integers if integers else _accumulate
        waiting = list(passes)
        with self._fsdp.active():
            # A process with fewer micro-batches repeats its last one at no weight, as the others need its rows.
            while self._go_on(share, has_work=bool(waiting)):
                waiting.pop(0)(True) if waiting else passes[-1](False)
        own = [*flags(), bool(integers and integers.is_bad)]
        raised = self._node.devices.any(*own, *(parameter in self._fsdp.used for parameter in reducer.parameters))
        for parameter, is_used in zip(reducer.parameters, raised[len(own) :], strict=True):
            if not is_used:
                parameter.grad = None
                if integers:
                    integers.sums.pop(parameter, None)
        *node_flags, is_bad = raised[: len(own)]
        if integers:
            integers.is_bad.fill_(is_bad)
        with reducer.listening(is_last=True):
            return node_flags, reducer.take_rest(node_flags)

    def _before_update(self, share: Share) -> None:
        # The sum may have reached only some of the node's processes, and their rows must stay those of one step.
        with share.clock.during(Phase.COMMUNICATION):
            self._node.agree_to_go_on()

    def _go_on(self, share: Share, has_work: bool) -> bool:
        share.world.check()
        with share.clock.during(Phase.COMMUNICATION):
            return self._node.agree_to_go_on(has_work)

    def _add_integers(self, own: nn.Parameter, rows: Tensor) -> None:
        reducer = self._scatter.reducer
        assert reducer
        if self._node.size == 1:
            # FSDP makes no collective for one process.
            reducer.add(own, reducer.as_integers(rows))
        else:
            reducer.add(own, self._scatter.sums.as_strided(rows.shape, rows.stride(), rows.storage_offset()))


def _accumulate(own: nn.Parameter, rows: Tensor) -> None:
    own.grad = rows if own.grad is None else own.grad.add_(rows)


def _set_forward(unit: nn.Module, function: Any) -> None:
    if function:
        vars(unit)["forward"] = function
    else:
        del vars(unit)["forward"]
