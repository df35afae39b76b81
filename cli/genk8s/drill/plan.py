"""The size of a drill, and the settings of its model that follow from it."""

import dataclasses
import secrets

from genk8s_trainers.drill.cues import steps_lasting

GRACE_SECONDS = 30
"""The model saves at once. A job's usual grace would only delay the clean-up when the bucket is broken."""

_MICRO_BATCH = 8
_CHECKS_WHILE_TRAINING = 5
"""The start, the deletion, the kill and both resizes. The model trains on for as long as each of them takes."""


@dataclasses.dataclass(frozen=True)
class Plan:
    nodes: int
    gpus: int
    timeout: float
    """The most seconds that one check may wait."""
    name: str = dataclasses.field(default_factory=lambda: f"drill-{secrets.token_hex(4)}")

    @property
    def procs(self) -> int:
        """A lone node without GPUs gets two processes, so that one outlives the other."""
        return self.gpus or (2 if self.nodes == 1 else 1)

    @property
    def fewer_nodes(self) -> int:
        return max(self.nodes - 1, 1)

    @property
    def ranks(self) -> int:
        return self.nodes * self.procs

    @property
    def steps(self) -> int:
        return steps_lasting(_CHECKS_WHILE_TRAINING * self.timeout)

    @property
    def overrides(self) -> list[str]:
        sizes = {"steps": self.steps, "global_batch": self.ranks * _MICRO_BATCH, "micro_batch": _MICRO_BATCH}
        return [f"train.{key}={value}" for key, value in (sizes | {"device": "cuda" if self.gpus else "cpu"}).items()]
