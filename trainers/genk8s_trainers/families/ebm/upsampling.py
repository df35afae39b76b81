"""An upsampler's files: a user's images enlarged, or images of the data shrunk and enlarged again."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from genk8s_trainers.data import SourceFile
from genk8s_trainers.data.images import Pixels, ValueRange
from genk8s_trainers.engine.task import Batch, File
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm.config import EbmConfig
from genk8s_trainers.families.ebm.model import shrunk
from genk8s_trainers.families.ebm.outputs import ImageSampler
from genk8s_trainers.networks.pixels import as_images, as_pixels
from genk8s_trainers.viz.images import grid, png, readable_files
from genk8s_trainers.viz.upscaled_files import GRID_FILE, result_names

_MOST_ROWS = 16
_MOST_TIMES_THE_SIDE = 4


class Upsampler:
    def __init__(self, config: EbmConfig, sampler: ImageSampler) -> None:
        assert config.model.upscale_factor
        self._config, self._sampler, self._factor = config, sampler, config.model.upscale_factor
        self._rows: list[dict[str, Pixels]] = []

    def of_files(self, files: list[SourceFile], indices: range) -> Iterator[File]:
        names, own = result_names(files, self._factor), files[indices.start : indices.stop]
        numbers = {file.name: number for number, file in enumerate(own, indices.start)}
        value_range, side = ValueRange(self._config.data.value_range, files), self._config.data.image_size
        for file, image in readable_files(own, value_range, may_be_thin=True, has_more=len(own) < len(files)):
            if image.width * image.height * self._factor**2 > (_MOST_TIMES_THE_SIDE * side) ** 2:
                raise UserError(
                    f"{file.name!r} has {image.width}x{image.height} pixels, and this upsampler was trained on "
                    f"{side // self._factor} a side. Shrink it, or train flowsr, which takes any size."
                )
            small = as_images(torch.from_numpy(np.array(image))[None])
            ((large, _),) = self._sampler.pixels([numbers[file.name]], small=small)
            self._show(small, large)
            yield names[file.name], png(large[0].numpy())
        if self._rows and indices.start == 0:
            yield GRID_FILE, self.grid()

    def of_batch(self, batch: Batch, numbers: Sequence[int]) -> Tensor:
        """Restore these images of the data, each under its own label unless the settings name some."""
        small = shrunk(as_images(batch["pixels"]), self._factor)
        labels = batch["label"] if self._sampler.takes_labels else None
        large = torch.cat([pixels for pixels, _ in self._sampler.pixels(numbers, labels, small)])
        self._show(small, large, batch["pixels"])
        return large

    def grid(self) -> bytes:
        side, nearest = self._config.data.image_size, Image.Resampling.NEAREST
        cells = [
            np.asarray(Image.fromarray(each).resize((side, side), nearest))
            for row in self._rows
            for each in row.values()
        ]
        return png(grid(cells, [name for row in self._rows for name in row], len(self._rows[0])))

    def _show(self, small: Tensor, large: Tensor, originals: Tensor | None = None) -> None:
        columns = {"input": as_pixels(small), "drawn": large} | ({} if originals is None else {"original": originals})
        for number in range(min(len(small), _MOST_ROWS - len(self._rows))):
            self._rows.append({name: images[number].cpu().contiguous().numpy() for name, images in columns.items()})
