"""A ready-made preparer for images."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from genk8s_trainers.data.compressed import with_file
from genk8s_trainers.data.images.decoding import decode_image
from genk8s_trainers.data.images.items import labelled_items
from genk8s_trainers.data.images.layout import ClassUse
from genk8s_trainers.data.preparer import CAPTION, Item, Preparer, Record
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError


class PicturePreparer(Preparer):
    """Records of `pixels` (uint8 [height, width, 3], each at its own size), `label`, and any `caption`."""

    kind = "pictures"
    class_use: ClassUse = "needed"

    def __init__(self, short_side: int | None = None, captions: bool = False) -> None:
        """Larger images are shrunk until their short side is `short_side`. With `captions`, batches hold those."""
        self.short_side, self._gives_captions = short_side, captions
        self.classes: list[str] = []

    def recipe(self) -> Mapping[str, Any]:
        return {"short_side": self.short_side}

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:
        if (side := stored.get("short_side")) and self.short_side and side < self.short_side:
            raise UserError(
                f"The images of {location} were shrunk to {side} pixels, but these settings need {self.short_side}. "
                "Prepare the source files again with these settings, or train on smaller images."
            )

    def items(self, source: Source) -> Sequence[Item]:
        items, self.classes = labelled_items(source, use=self.class_use)
        return items

    def info(self) -> Mapping[str, Any]:
        return {"classes": self.classes}

    def load(self, item: Item) -> Iterable[Record]:
        image = decode_image(content := item.files[0].read(), value_range=self.value_range)
        fields = with_file(self.convert(image), content)
        return [item.captioned({**fields, "label": np.array(item.label, np.int64)})]

    def batched(self, fields: tuple[str, ...], location: str) -> tuple[str, ...]:
        if self._gives_captions and fields and CAPTION not in fields:
            raise UserError(
                f"The images of {location} have no captions, which this model needs. "
                "Put a .txt beside each, or name their column with data.caption_column."
            )
        return tuple(name for name in fields if name != CAPTION or self._gives_captions)

    def convert(self, image: Image.Image) -> Record:
        """An image's fields, apart from its label."""
        if self.short_side and (scale := self.short_side / min(image.size)) < 1:
            size = round(image.width * scale), round(image.height * scale)
            image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
        return {"pixels": np.asarray(image)}
