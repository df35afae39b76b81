"""Why an attempt ended."""

from enum import StrEnum


class Cause(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"
    """It reached `train.stop_at`."""
    DIVERGED = "diverged"
    """Nearly all of its latest updates were skipped."""
    PREEMPTED = "preempted"
    """A node was asked to leave, by SIGTERM or Ctrl-C."""
    RESIZED = "resized"
    EVICTED = "evicted"
    """A node was put aside for its hardware."""
    NODE_LOST = "node_lost"
    CRASH = "crash"
    """A worker died without a Python exception."""
    HANG = "hang"
    ERROR = "error"
    CORRUPT = "corrupt"
    """A rank's state differed from that of the others."""
    SUPERSEDED = "superseded"
    LOST = "lost"
    """Every node died, so no ending was recorded."""
    FORKED = "forked"
    IMPORTED = "imported"


COMPLETE = (Cause.FINISHED, Cause.STOPPED)
FINAL = (*COMPLETE, Cause.DIVERGED)
"""All ranks have agreed on these and saved, and no attempt follows."""
SEEDED = (Cause.FORKED, Cause.IMPORTED)
GRACEFUL = (Cause.PREEMPTED, Cause.RESIZED, Cause.EVICTED)
FAULTS = (Cause.CRASH, Cause.HANG, Cause.ERROR, Cause.CORRUPT)
LOSSES = (Cause.NODE_LOST, Cause.LOST)
RESTARTS = (*GRACEFUL, *FAULTS, *LOSSES)


def most_severe(*causes: Cause | None) -> Cause | None:
    """The cause to record when several are known.

    A final cause outranks a fault, and a fault outranks an orderly stop. Of equal ones, the first is taken.
    """
    known = [cause for cause in causes if cause]
    return max(known, key=lambda cause: 2 if cause in FINAL else 0 if cause in GRACEFUL else 1, default=None)
