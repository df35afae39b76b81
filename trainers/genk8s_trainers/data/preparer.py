"""What a family gives `prepare`: a list of items, and how each becomes records."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from genk8s_trainers.data.files import SourceFile
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Record = Mapping[str, "NDArray[Any]"]
"""One sample. A split's records share field names, types and numbers of axes; the shapes may differ."""

TRAIN, HELD_OUT = "train", "held_out"


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """One piece of work: an image, an object with its views, or a block of a table's rows."""

    name: str
    """Unique. It is shown if the item is broken, and decides which records are held out."""
    files: tuple[SourceFile, ...] = ()
    label: int = 0
    split: str | None = None
    """`TRAIN` or `HELD_OUT` if the source says so. Otherwise each record is held out with chance `data.held_out`."""


class Preparer(ABC):
    """Making one must be quick: training does, only to learn its `kind`."""

    kind: str
    """Names the layout of the records. Training refuses data of another kind."""
    batch_size = 32
    """Most records in one call of `encode`."""

    def recipe(self) -> Mapping[str, Any]:
        """As JSON, every setting that changes the records. Work is resumed or reused only under the same recipe."""
        return {}

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:  # noqa: B027 (optional)
        """Raise `UserError` if data prepared under `stored` go against these settings. `items` may not have run."""

    @abstractmethod
    def items(self, source: Source) -> Sequence[Item]:
        """All the work, in an order that depends on the source alone. Every process calls this once."""

    def info(self) -> Mapping[str, Any]:
        """As JSON, what training must know of the data, such as class or column names. Called after `items`."""
        return {}

    @abstractmethod
    def load(self, item: Item) -> Iterable[Record]:
        """An item's records. Runs on several threads. `BrokenItem` skips the item, and `UserError` stops the job."""

    def encode(self, records: Sequence[Record], split: str, device: "torch.device") -> Sequence[Record]:
        """Work that pays in batches, such as a tokenizer's. It gives one record for each, and gradients are off."""
        return records


def check_settings(
    keys: Iterable[str], given: object, stored: Mapping[str, Any], location: str, section: str = "data"
) -> None:
    """Refuse a setting of the dataclass `given` that prepared data would ignore. A default leaves it to them."""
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
