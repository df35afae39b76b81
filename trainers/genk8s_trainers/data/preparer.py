"""What a family gives `prepare`: a list of items, and how each becomes records."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from genk8s_trainers.data.files import SourceFile
from genk8s_trainers.data.names import HELD_OUT as HELD_OUT
from genk8s_trainers.data.names import TRAIN as TRAIN
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from genk8s_trainers.data.images.value_range import ValueRange

Record = Mapping[str, Any]
"""One sample, of NumPy arrays and strings.

A split's records share field names, types and numbers of axes; the shapes may differ.
"""

CAPTION = "caption"


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """One piece of work: an image, an object with its views, or a block of a table's rows."""

    name: str
    """A unique name. It is shown if the item is broken, and its hash decides which records are held out."""
    files: tuple[SourceFile, ...] = ()
    label: int = 0
    split: str | None = None
    """`TRAIN` or `HELD_OUT` if the source says so. Otherwise each record is held out with chance `data.held_out`."""
    caption: Callable[[], str] | None = None
    """Reads the caption. Either all of a source's items have one, if only an empty one, or none has."""
    bundle: str = ""
    """The items of one bundle are prepared one after another, because they are cheap to read only together."""

    def captioned(self, record: Record) -> Record:
        return record if self.caption is None else {**record, CAPTION: self.caption()}


class Preparer(ABC):
    """Turns a source's files into records.

    Keep the constructor quick, as training also creates one to check its data.
    """

    kind: str
    """Names the layout of the records. Training refuses data of another kind."""
    batch_size = 32
    """The largest number of records in one call of `encode`."""
    value_range: "ValueRange | None" = None
    """What to give `decode_image`, so that all 16-bit and float images get one range. It is set before `items`."""

    def recipe(self) -> Mapping[str, Any]:
        """Return every setting that changes the records, as JSON data. Work is reused only under the same recipe."""
        return {}

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:  # noqa: B027 (optional)
        """Raise `UserError` if data prepared under `stored` go against these settings. `items` may not have run."""

    @abstractmethod
    def items(self, source: Source) -> Sequence[Item]:
        """All the work, in an order that depends on the source alone. Every process calls this once."""

    def info(self) -> Mapping[str, Any]:
        """Return what training must know about the data, such as class names, as JSON data.

        It is called after `items`.
        """
        return {}

    @abstractmethod
    def load(self, item: Item) -> Iterable[Record]:
        """An item's records. Runs on several threads. `BrokenItem` skips the item, and `UserError` stops the job."""

    def encode(self, records: Sequence[Record], split: str, device: "torch.device") -> Sequence[Record]:
        """Transform a batch of records, as a tokenizer does, and return one record for each. Gradients are off."""
        return records

    def batched(self, fields: tuple[str, ...], location: str) -> tuple[str, ...]:
        """Those of the stored fields that `batch` gives to the model."""
        return fields

    def picture(self, item: Item) -> "NDArray[np.uint8] | None":
        """What the contact sheet shows of an item, as [height, width, 3]. By default, its first record's `pixels`."""
        pixels = np.asarray(next(iter(self.load(item)), {}).get("pixels", ()))
        return pixels if pixels.dtype == np.uint8 and pixels.shape[2:] == (3,) else None


def check_settings(
    keys: Iterable[str], given: object, stored: Mapping[str, Any], location: str, section: str = "data"
) -> None:
    """Raise `UserError` if a setting in the dataclass `given` differs from the one that the data were prepared with.

    A setting left at its default accepts the stored value.
    """
    defaults = type(given)()
    for key in keys:
        value = getattr(given, key)
        if key not in stored or value == getattr(defaults, key):
            continue
        if set(value) != set(stored[key]) if isinstance(value, list) else value != stored[key]:
            then, now = (json.dumps(each, ensure_ascii=False)[:100] for each in (stored[key], value))
            raise UserError(
                f"{location} was prepared with {section}.{key}={then}, not {now}. "
                "Set that value, or prepare the source files again with these settings."
            )
