"""What a run stores about its data, so that it can sample without them."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from genk8s_trainers.families.jump.schedules import Solved
from genk8s_trainers.utils.json_tensors import from_json_tensor, to_json_tensor

FORMAT = 1
TABLE, DOCUMENTS, RATINGS, IMAGES = "table", "documents", "ratings", "images"
RANGES = "ranges"
"""A table's derived tensor with the least and greatest training value of each column."""


@dataclasses.dataclass
class DataMetadata:
    form: str
    shape: list[int]
    names: list[str] = dataclasses.field(default_factory=list)
    """The names of the columns, words or films. It is empty if they are only numbered."""
    whole: list[bool] = dataclasses.field(default_factory=list)
    """Which columns hold only whole numbers; one entry may stand for all."""
    scales: list[float] = dataclasses.field(default_factory=list)
    """What each column is divided by for the network, with `data.rescale`."""
    gaps: list[float] = dataclasses.field(default_factory=list)
    """For a table, each column's smallest non-zero magnitude. Samples below half of it are set to 0."""
    floor: float | None = 0.0
    ceiling: float | None = None
    solved: Solved | None = None

    def name(self, column: int) -> str:
        return self.names[column] if self.names else f"column_{column + 1}"

    def as_derived(self) -> dict[str, Tensor]:
        return {"about": to_json_tensor(self, FORMAT)}

    @classmethod
    def of(cls, derived: Mapping[str, Tensor]) -> "DataMetadata":
        fields = from_json_tensor(derived["about"], FORMAT)
        return cls(solved=Solved(**fields.pop("solved")), **fields)
