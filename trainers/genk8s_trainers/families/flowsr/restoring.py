"""Restoring images of any size. Only the result is ever held at its full size."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from genk8s_trainers.engine.seeding import seed_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr.config import FlowSrSampleConfig
from genk8s_trainers.families.flowsr.degrading import enlarged, perturbed
from genk8s_trainers.families.flowsr.model import Flow
from genk8s_trainers.families.flowsr.samplers import solve
from genk8s_trainers.families.flowsr.tiling import Span, tiles
from genk8s_trainers.networks.pixels import as_pixels

_NOISE_CELL = 64
_FILTER_REACH = 2


def noise_at(seeds: Sequence[int], use: str, rows: slice, columns: slice) -> Tensor:
    """Return a window of the infinite noise image that each seed defines.

    The noise is drawn on the CPU in fixed cells, so overlapping tiles and different devices get the same values.
    """
    down, across = (range(part.start // _NOISE_CELL, -(-part.stop // _NOISE_CELL)) for part in (rows, columns))
    cells, generator = torch.empty(len(seeds), len(down), len(across), 3, _NOISE_CELL, _NOISE_CELL), torch.Generator()
    for cell, place in zip(cells.flatten(0, 2), itertools.product(seeds, down, across), strict=True):
        cell.normal_(generator=generator.manual_seed(seed_of(use, *place)))
    plane = cells.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return plane[:, :, _moved(rows, down.start * _NOISE_CELL), _moved(columns, across.start * _NOISE_CELL)]


@dataclasses.dataclass
class Restoration:
    """The restoration of a batch of low-resolution images, each with its own seed."""

    model: Flow
    sample: FlowSrSampleConfig
    small: Tensor
    seeds: Sequence[int]
    labels: Tensor | None = None
    calls: float = dataclasses.field(default=0, init=False)
    """After restoring, the number of network evaluations (NFE), averaged over images and tiles."""

    @property
    def _size(self) -> tuple[int, int]:
        scale = self.model.config.ir.scale
        return self.small.shape[2] * scale, self.small.shape[3] * scale

    def images(self) -> Tensor:
        result = torch.empty(len(self.small), 3, *self._size, device=self.model.device)
        for rows, columns, values in self._pieces():
            result[:, :, rows, columns] = values
        return result

    def pixels(self) -> Tensor:
        """Return the result as uint8 pixels on the CPU."""
        result = torch.empty(len(self.small), *self._size, 3, dtype=torch.uint8)
        for rows, columns, values in self._pieces():
            if not values.isfinite().all():
                raise UserError("The model gives values that are not finite. Take an earlier --step.")
            result[:, rows, columns] = as_pixels(values).cpu()
        return result

    def _pieces(self) -> Iterator[tuple[slice, slice, Tensor]]:
        plan = list(tiles(*self._size, self.sample.min_size, self.sample.refield))
        self.calls = 0
        for rows, columns in plan:
            yield rows.kept, columns.kept, self._tile(rows, columns)[:, :, rows.kept_of_seen, columns.kept_of_seen]
        self.calls /= len(plan) * len(self.small)

    def _tile(self, rows: Span, columns: Span) -> Tensor:
        model, condition = self.model, self._condition(rows.seen, columns.seen)

        def field(x: Tensor, times: Tensor, places: Tensor | slice) -> Tensor:
            self.calls += len(x)
            return model.velocity(x, times, condition[places], None if self.labels is None else self.labels[places])

        def draw(step: int) -> Tensor:
            return noise_at(self.seeds, f"step {step}", rows.seen, columns.seen).to(model.device)

        return solve(field, perturbed(condition, draw(-1), model.config.ir), self.sample, model.config.fm_model, draw)

    def _condition(self, rows: slice, columns: slice) -> Tensor:
        """Return this window of the enlarged images. Only the part that the filter reads is enlarged."""
        ir = self.model.config.ir
        down, across = (
            slice(max(0, part.start // ir.scale - _FILTER_REACH), -(-part.stop // ir.scale) + _FILTER_REACH)
            for part in (rows, columns)
        )
        around = enlarged(self.small[:, :, down, across].to(self.model.device), ir)
        return around[:, :, _moved(rows, down.start * ir.scale), _moved(columns, across.start * ir.scale)]


def _moved(part: slice, origin: int) -> slice:
    return slice(part.start - origin, part.stop - origin)
