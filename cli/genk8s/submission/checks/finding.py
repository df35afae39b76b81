"""The result of one check."""

import dataclasses
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """It could not be checked, or may come right by itself."""
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    """Unless all is well, the cause and the fix."""
