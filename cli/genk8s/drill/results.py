"""The drill's table."""

import dataclasses
from enum import StrEnum

from genk8s.terminal.run_summary import printable
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.utils.formatting import duration


class Result(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """It works, and could be better."""
    FAILED = "failed"
    SKIPPED = "skipped"
    """It does not apply to this job."""
    NOT_RUN = "not run"
    """The drill ended before it."""


class CheckError(Genk8sError):
    """A failure that belongs in the row `check`, whichever check has come across it."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(message)
        self.check = check


@dataclasses.dataclass(frozen=True)
class Outcome:
    result: Result
    message: str = ""
    """For a failure, the cause and the fix."""
    stalled_seconds: float | None = None
    recovery_seconds: float | None = None


@dataclasses.dataclass
class Report:
    checks: dict[str, Outcome]
    seconds: float = 0.0
    is_interrupted: bool = False

    @property
    def has_passed(self) -> bool:
        return all(outcome.result not in (Result.FAILED, Result.NOT_RUN) for outcome in self.checks.values())

    def as_json(self) -> dict[str, object]:
        checks = [{"check": name} | dataclasses.asdict(outcome) for name, outcome in self.checks.items()]
        return {"passed": self.has_passed, "seconds": self.seconds, "checks": checks}

    def as_table(self) -> str:
        def line(check: str, result: str, stalled: str, recovery: str, message: str) -> str:
            return f"{check:<15}{result:<8}{stalled:>8}{recovery:>10}  {' '.join(message.split())}".rstrip()

        lines = [line("check", "result", "stalled", "recovery", "")]
        for name, outcome in self.checks.items():
            times = (
                "" if each is None else f"{each:.1f} s" for each in (outcome.stalled_seconds, outcome.recovery_seconds)
            )
            lines.append(line(name, outcome.result, next(times), next(times), outcome.message))
        verdict = "passed in" if self.has_passed else "was interrupted after" if self.is_interrupted else "failed after"
        return printable("\n".join([*lines, "", f"The drill {verdict} {duration(self.seconds)}."]))
