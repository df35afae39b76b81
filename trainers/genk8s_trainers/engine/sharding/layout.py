"""Going between this process's rows and whole tensors: for the gradient's norm, evaluations and checkpoints."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication

from genk8s_trainers.checkpoints.shards import Groups, Shard, StagingBuffer
from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.optimizer_state import RECORD
from genk8s_trainers.engine.sharding.fsdp import Fsdp, rows_of
from genk8s_trainers.errors import Genk8sError


class ShardedLayout(Layout):
    """The node's processes call its methods together, but for `own_part`."""

    def __init__(
        self, model: nn.Module, units: Sequence[nn.Module], node: Node, device: torch.device, is_exact: bool
    ) -> None:
        super().__init__(model)
        self.node, self.fsdp = node, Fsdp(model, units, node, device)
        self.parts = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p in self.fsdp.lengths}
        self._is_exact = is_exact

    @contextlib.contextmanager
    def beginning_step(self, is_trial: bool) -> Iterator[None]:
        """The task gets DTensors, with which an operation either sees all rows or fails.

        Its other tensors, such as buffers, are whole and equal on all ranks, so they may be mixed with those.
        """
        self.node.agree_to_go_on()
        before = {part: part.detach().clone() for part in self.fsdp.lengths if is_trial and part.requires_grad}
        with self.fsdp.active(), implicit_replication():
            yield
        if not is_trial:
            self.fsdp.adopt_freezing()
        for part, rows in before.items():
            part.detach().copy_(rows)

    @contextlib.contextmanager
    def evaluating(self, replacements: Mapping[str, Tensor]) -> Iterator[None]:
        """A task may call any part of the model, as often as it likes. So each process gets all of the weights."""
        self.node.agree_to_go_on()
        world, own = (
            self.node.devices,
            {name: p.data for name, p in self.model.named_parameters() if name in self.parts},
        )
        try:
            padded = {
                name: _room_for(rows, self.fsdp.lengths[self.parts[name]], world.size) for name, rows in own.items()
            }
        except torch.OutOfMemoryError:
            padded = {}
        if any(world.any(not padded)):
            raise Genk8sError("The whole model does not fit beside training. Use `genk8s sample` or `genk8s eval`.")
        try:
            for name, rows in own.items():
                whole = world.gather_rows(replacements.get(name, rows), padded.pop(name))
                self.parts[name].data = whole[: self.fsdp.lengths[self.parts[name]]]
            yield
        finally:
            for name, rows in own.items():
                self.parts[name].data = rows

    def norm_of(self, gradients: Sequence[Tensor]) -> Tensor:
        if self._is_exact:
            return _exact_norm(gradients, self.node.devices)
        squares = super().norm_of(gradients).float().square().reshape(1)
        return self.node.devices.total(squares).sqrt()[0]

    def note_update(self) -> None:
        self.fsdp.reclaim_memory()

    def own_part(self, group: str, name: str, whole: Tensor) -> Tensor:
        return rows_of(whole, self.node.rank, self.node.size) if self._is_cut(group, name, whole) else whole

    def outline(self, groups: Groups, node: World | None = None) -> Groups:
        if node is None:
            self.node.agree_to_go_on()
        cut = [
            (group, name)
            for group in groups
            for name in groups[group]
            if self._is_cut(group, name, groups[group][name])
        ]
        lengths = (node or self.node.devices).gather([len(groups[group][name]) for group, name in cut])
        outline = {group: dict(tensors) for group, tensors in groups.items()}
        for (group, name), of_processes in zip(cut, zip(*lengths, strict=True), strict=True):
            rows = groups[group][name]
            outline[group][name] = rows.new_empty(()).expand(sum(of_processes), *rows.shape[1:])
        return outline

    def fill(
        self,
        buffers: Iterable[StagingBuffer],
        plan: Sequence[Shard],
        groups: Groups,
        rank: int,
        node: World | None = None,
    ) -> None:
        """The node gathers the tensors of its own files, one at a time. So the files are those of an unsharded run."""
        world, own = node or self.node.devices, {buffer.shard.name: buffer for buffer in buffers}

        def whole_tensors(shard: Shard) -> Iterator[tuple[str, Tensor]]:
            for name, outline in shard.tensors.items():
                tensor = groups[shard.group][name]
                if self._is_cut(shard.group, name, tensor):
                    rows = tensor.to(world.device)
                    tensor = world.gather_rows(rows, _room_for(rows, len(outline), world.size))[: len(outline)]
                yield name, tensor

        for shard in (shard for shard in plan if shard.rank // world.size == rank // world.size):
            if shard.name in own:
                own[shard.name].fill(whole_tensors(shard))
            else:
                for _ in whole_tensors(shard):
                    pass

    def _is_cut(self, group: str, name: str, tensor: Tensor) -> bool:
        if group == "optimizer":
            return tensor.ndim > 0 and not name.endswith(RECORD)
        return group in ("model", "ema") and name in self.parts


def _room_for(rows: Tensor, length: int, processes: int) -> Tensor:
    return rows.new_empty(length + -length % processes, *rows.shape[1:])


def _exact_norm(gradients: Sequence[Tensor], node: World) -> Tensor:
    """It does not depend on the cut: each tensor's squares are summed as integers, at a scale that its largest sets."""
    device = gradients[0].device
    own = torch.stack(
        [each.abs().max().double() if each.numel() else each.new_zeros(()).double() for each in gradients]
    )
    sizes = torch.tensor([each.numel() for each in gradients], dtype=torch.float64, device=device)
    of_processes = node.gather_rows(torch.stack([own, sizes])[None], own.new_empty(node.size, 2, len(gradients)))
    largest, sizes = of_processes[:, 0].amax(0), of_processes[:, 1].sum(0)
    scales = (2.0**62 / sizes.clamp(min=1) / largest.square()).nan_to_num(0, 0, 0)
    sums = [
        each.double().square_().mul_(scale).round_().long().sum() for each, scale in zip(gradients, scales, strict=True)
    ]
    squares = (node.total(torch.stack(sums)) / scales).where(scales > 0, 0)
    return squares.sum().sqrt().where(largest.isfinite().all(), math.nan).float()
