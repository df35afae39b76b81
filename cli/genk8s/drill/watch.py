"""Waiting for a drill's job. Every wait has a limit, and ends early on anything that should not have happened."""

import contextlib
import re
import time
from collections.abc import Callable
from typing import TypeVar

from genk8s.cluster.client import NoClusterError, one_line
from genk8s.drill.hardware import refuse_bad_nodes
from genk8s.drill.results import CheckError
from genk8s.drill.site import Sighting, Site
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.hardware.records import HardwareRecords
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord
from genk8s_trainers.runs.causes import FAULTS, Cause
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.formatting import counted, duration

T = TypeVar("T")

_POLL_SECONDS = 1.0
_LOOK_SECONDS = 4.0
"""A look at the whole job takes many requests, so most polls read only the newest attempt."""
_QUIET_SECONDS = 30.0
"""A shorter wait is usual, and needs no explanation."""
_WARNING = re.compile(r"\S+ (?:warning|error): (.*)")


class Watch:
    def __init__(self, site: Site, name: str) -> None:
        self.run = Run(f"{site.store.url}/{name}")
        self.killed_attempt: int | None = None
        """The one attempt that may end in a crash."""
        self._site = site
        self._seen = Sighting(False, None)

    def until_training(self, nodes: int, after: int = 0) -> AttemptRecord:
        """Wait for steps of an attempt of this size, whose number is above `after`."""
        ranks = nodes * self._site.plan.procs

        def stepping() -> AttemptRecord | None:
            if self._seen.has_finished:
                raise Genk8sError("The model ran out of steps first, as the checks were slow. Raise --timeout.")
            numbers = self.run.attempt_numbers()
            latest = Attempt(self.run.store, numbers[-1]).read(is_latest=True) if numbers else None
            if latest is None or latest.number <= after or latest.cause or latest.claim.world_size != ranks:
                return None
            # A step's row is stored for certain only with the progress of the step after it.
            return latest if (latest.progress.step or 0) >= (latest.progress.start_step or 0) + 2 else None

        def lack() -> str:
            if after and self.run.attempt_numbers()[-1:] == [after] and self.run.attempts()[-1].cause is None:
                return "The disturbance did not reach the job"
            return f"The job did not train on {counted(nodes, 'node')}"

        return self._until(stepping, lack)

    def until_finished(self) -> None:
        self._until(lambda: self._seen.has_finished, lambda: "The job did not finish")

    def _until(self, find: Callable[[], T | None], lack: Callable[[], str]) -> T:
        began, next_look, next_remark, told = time.monotonic(), 0.0, _QUIET_SECONDS, ""
        while True:
            waited = time.monotonic() - began
            try:
                if waited >= next_look:
                    self._look()
                    next_look = waited + _LOOK_SECONDS
                if found := find():
                    self._check_run()
                    return found
                reason = self._seen.reason
            except (StoreError, NoClusterError) as error:
                # This machine's own connection may be away for a moment.
                reason = str(error)
            if waited > self._site.plan.timeout:
                limit = duration(self._site.plan.timeout)
                advice = "If it is only slow, raise --timeout."
                raise Genk8sError(" ".join([f"{lack()} within {limit}.", *self._diagnosis(reason), advice]))
            if waited > next_remark:
                next_remark = waited + _QUIET_SECONDS
                if (remark := " ".join(self._diagnosis(reason))) not in (told, ""):
                    note(told := remark)
            time.sleep(_POLL_SECONDS)

    def _look(self) -> None:
        try:
            self._check_run()
            self._seen = self._site.look()
        except Genk8sError:
            # A node records its failed check before it fails to start, and the check says more.
            with contextlib.suppress(StoreError):
                self._check_nodes()
            raise
        self._check_nodes()

    def _check_nodes(self) -> None:
        refuse_bad_nodes(HardwareRecords(self.run.store, self._site.job_id).describe())

    def _check_run(self) -> None:
        """A real job would retry or do without, but each of these is a fault that the drill is there to find."""
        if failed := self.run.latest_startup_failure(self._site.job_id):
            raise Genk8sError(failed.message)
        for attempt in self.run.attempts():
            if error := attempt.progress.checkpoint_error:
                raise CheckError("store", f"A save failed: {error}")
            is_intended = attempt.number == self.killed_attempt and attempt.cause == Cause.CRASH
            if attempt.cause in FAULTS and not is_intended:
                told = attempt.failure.message if attempt.failure else "No reason was recorded."
                raise Genk8sError(f"Attempt {attempt.number} ended by itself ({attempt.cause}): {told}")

    def _diagnosis(self, reason: str | None) -> list[str]:
        """The clean-up removes the logs, so what they say must go into the message."""
        lines: list[str] = []
        with contextlib.suppress(Genk8sError):
            lines = self._site.recent_log()
        warnings = [found[1] for line in lines if (found := _WARNING.search(line))]
        logged = [f"The log says: {one_line(line)}." for line in (warnings or lines)[-1:]]
        return [reason, *logged] if reason else logged
