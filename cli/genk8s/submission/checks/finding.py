"""The result of one check."""

import dataclasses
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """The check could not be made, or the problem may go away by itself."""
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    """For a warning or a failure, it gives the cause and the fix."""
