"""The comparison grid: the input, bicubic upscaling, the flow's result and, if there is one, the original."""

import numpy as np
from torch import Tensor

from genk8s_trainers.data.images import Pixels
from genk8s_trainers.families.flowsr.config import RestorationConfig
from genk8s_trainers.families.flowsr.degrading import enlarged
from genk8s_trainers.networks.pixels import as_pixels
from genk8s_trainers.viz.images import grid, png

MOST_ROWS = 16
LARGEST_SIDE = 256


class ComparisonGrid:
    def __init__(self, ir: RestorationConfig) -> None:
        self._ir = ir
        self.rows: list[dict[str, Pixels]] = []

    def add(self, small: Tensor, results: dict[str, Pixels]) -> None:
        """Add a row for one image [3, height, width] and its results by caption. A large image is centre-cropped."""
        if len(self.rows) == MOST_ROWS:
            return
        scale = self._ir.scale
        side = LARGEST_SIDE // scale
        top, left = (max(0, length - side) // 2 for length in small.shape[1:])
        middle = small[None, :, top : top + side, left : left + side].cpu()
        plain = {"input": "nearest"} | ({"bicubic": "bicubic"} if scale > 1 else {})
        row = {name: as_pixels(enlarged(middle, self._ir, mode))[0].numpy() for name, mode in plain.items()}
        for name, pixels in results.items():
            row[name] = pixels[top * scale : (top + side) * scale, left * scale : (left + side) * scale].copy()
        self.rows.append(row)

    def png(self) -> bytes:
        cells = [pixels for row in self.rows for pixels in row.values()]
        side = max(max(cell.shape[:2]) for cell in cells)
        squares = [
            np.pad(cell, [(0, side - cell.shape[0]), (0, side - cell.shape[1]), (0, 0)], constant_values=255)
            for cell in cells
        ]
        return png(grid(squares, [name for row in self.rows for name in row], len(self.rows[0])))
