"""Where a model's parameters lie. Here each process has them all; `sharding` cuts them over a node's processes."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from genk8s_trainers.checkpoints.shards import Groups, Shard, StagingBuffer
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.previews import with_copies


class Layout:
    """Between passes the model's parameters are this process's own parts, which optimisers update as they would any."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.parts: dict[str, nn.Parameter] = {}
        """The parameters of which this process has only some rows, under each of their names."""

    def beginning_step(self, is_trial: bool) -> contextlib.AbstractContextManager[None]:
        """Encloses the task's `begin_step`. What a trial does to the trainable weights is undone."""
        return with_copies(self.model, {}) if is_trial else contextlib.nullcontext()

    def evaluating(self, replacements: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[None]:
        """Inside, the model is whole, and has copies of its trainable weights or of their `replacements`."""
        return with_copies(self.model, replacements)

    def norm_of(self, gradients: Sequence[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients, foreach=True)

    def note_update(self) -> None:
        """An optimiser has stepped."""

    def own_part(self, group: str, name: str, whole: Tensor) -> Tensor:
        """What this process keeps of a checkpoint's tensor."""
        return whole

    def outline(self, groups: Groups, node: World | None = None) -> Groups:
        """Tensors of the shapes that a checkpoint has. `node` replaces the node's usual group."""
        return groups

    def fill(
        self,
        buffers: Iterable[StagingBuffer],
        plan: Sequence[Shard],
        groups: Groups,
        rank: int,
        node: World | None = None,
    ) -> None:
        """Copy the tensors into the buffers of this `rank`. The `plan` was made from the outline, for all ranks."""
        for buffer in buffers:
            buffer.fill()
