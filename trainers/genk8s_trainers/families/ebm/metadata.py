"""What a run stores about its labels, so that it can sample without its data."""

import dataclasses
import math
from collections.abc import Mapping

from torch import Tensor

from genk8s_trainers.utils.json_tensors import from_json_tensor, to_json_tensor

FORMAT = 1
FACTOR = "factor"
"""The value of `encoder` for a 2D run, whose labels choose one of its densities."""


@dataclasses.dataclass
class DataMetadata:
    encoder: str
    sizes: list[int] = dataclasses.field(default_factory=list)
    """The same as `model.num_classes`."""
    names: list[str] = dataclasses.field(default_factory=list)
    """The names of the classes or of the 2D densities."""

    @property
    def limits(self) -> list[int | None]:
        """For each number of a label, how many whole values it may take; None for a real number."""
        if self.encoder == "position":
            return [None] * self.sizes[0]
        return [*self.sizes[:5], *self.sizes] if self.encoder == "relation" else [*self.sizes]

    @property
    def choices(self) -> str:
        if self.names:
            return ", ".join(self.names[:20]) + ", ..." * (len(self.names) > 20)
        if self.encoder == "position":
            return f"{self.sizes[0]} numbers with spaces between"
        return f"whole numbers with spaces between, below {' '.join(map(str, self.limits))}" if self.sizes else "none"

    def parse(self, text: str) -> list[float] | None:
        """Parse a label that a user wrote, or return None if this run lacks it. A name wins over a number."""
        if text in self.names:
            return [self.names.index(text)]
        try:
            values = [float(word) for word in text.split()]
        except ValueError:
            return None
        if not values or len(values) != len(self.limits) or not all(map(math.isfinite, values)):
            return None
        pairs = zip(values, self.limits, strict=True)
        return values if all(top is None or (value.is_integer() and 0 <= value < top) for value, top in pairs) else None

    def caption(self, label: list[float]) -> str:
        return self.names[int(label[0])] if self.names else " ".join(f"{value:.2g}" for value in label)

    def as_derived(self) -> dict[str, Tensor]:
        return {"labels": to_json_tensor(self, FORMAT)}

    @classmethod
    def of(cls, derived: Mapping[str, Tensor]) -> "DataMetadata":
        return cls(**from_json_tensor(derived["labels"], FORMAT))
