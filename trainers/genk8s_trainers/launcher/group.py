"""What a node does in every attempt, whatever it runs: deciding why it ends, and recording that and its log."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Iterable, Sequence

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.launcher.display import Display
from genk8s_trainers.launcher.rendezvous.client import RendezvousClient
from genk8s_trainers.launcher.rendezvous.protocol import Round, Start
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, Attempt, Ending
from genk8s_trainers.runs.causes import COMPLETE, Cause, most_severe
from genk8s_trainers.runs.journal import Journal

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_ROOT_CAUSE_SECONDS = 5.0
"""How long a node whose workers have lost their peers waits for another node to report the cause."""
ANSWER_SECONDS = 10.0
"""How long a worker has to begin leaving once the attempt has broken off."""


@dataclasses.dataclass
class AgentContext:
    """The objects that a node keeps from one attempt to the next."""

    spec: RunSpec
    code: PinnedCode
    run: Run
    rendezvous: RendezvousClient
    changed: asyncio.Event
    exporter: Exporter
    display: Display
    grace_seconds: float | None = None
    is_attended: bool = False
    """Whether a person has started this node from a shell."""
    deadline: float | None = None
    """When workers that are still running are killed, on the monotonic clock."""

    async def await_change(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TICK_SECONDS):
                await self.changed.wait()
        self.changed.clear()

    def ending_of(self, group: Round) -> Cause | None:
        """Why the round must end, if it must. The rendezvous may say so, or this node may have been asked to leave."""
        view, own = self.rendezvous.view, Cause.PREEMPTED if self.rendezvous.node_state.is_leaving else None
        if view.round is None or view.round.id != group.id:
            return Cause.NODE_LOST
        has_failed = view.outcome is not None and not view.outcome.succeeded
        return most_severe(view.round.ending, own, Cause.ERROR if has_failed else None)


class Group:
    def __init__(self, context: AgentContext, group: Round, start: Start) -> None:
        self._context, self._group = context, dataclasses.replace(group, start=start)
        self._start, self._attempt = start, Attempt(context.run.store, start.attempt)
        own = context.rendezvous.node_state.member
        first_rank = sum(member.procs for member in group.members[: group.members.index(own)])
        self._ranks = range(first_rank, first_rank + own.procs)
        self._has_keyboard = context.is_attended and group.world_size == 1
        self._journals: dict[int, Journal] = {rank: self._attempt.log_journal(rank) for rank in self._ranks}
        self._earlier_interruptions = context.rendezvous.interruptions
        self._cause: Cause | None = None
        self._failed: Ending | None = None
        self._peers_lost_at: float | None = None

    @contextlib.asynccontextmanager
    async def _flushing(self) -> AsyncIterator[None]:
        flushing = asyncio.create_task(self._keep_flushing())
        try:
            yield
        finally:
            flushing.cancel()

    async def _conclude(self) -> Ending:
        assert self._cause is not None
        ending = self._failed if self._failed and self._cause not in COMPLETE else Ending(self._cause)
        await asyncio.to_thread(self._record, self._cause, ending)
        return dataclasses.replace(ending, cause=self._cause)

    def _decide_cause(self, endings: Sequence[Ending]) -> None:
        self._note_first_failure(ending for ending in endings if ending.cause)
        outside = self._context.ending_of(self._group)
        self._cause = most_severe(self._cause, outside, *(ending.cause for ending in endings))
        if endings and self._cause is None:
            self._peers_lost_at = self._peers_lost_at or time.monotonic()
            if time.monotonic() - self._peers_lost_at > _ROOT_CAUSE_SECONDS:
                # The workers lost their peers, and nobody has said why. If the rendezvous was connected throughout and
                # missed no node, the fault lies in the network or its set-up, and counts as an error.
                was_watched = self._context.rendezvous.interruptions == self._earlier_interruptions
                self._cause = Cause.ERROR if was_watched else Cause.NODE_LOST
                self._note_first_failure(endings if self._cause == Cause.ERROR else ())
        self._context.rendezvous.update(round=dataclasses.replace(self._group, ending=self._cause))

    def _note_first_failure(self, endings: Iterable[Ending]) -> None:
        if self._failed is None and (failed := next((ending for ending in endings if ending.failure), None)):
            self._failed = failed
            if failed.failure and not failed.is_users_mistake:
                self._note(failed.failure.rank, f"error: {failed.failure.message}")

    def _note(self, rank: int | None, text: str) -> None:
        self._take_line(self._ranks[0] if rank is None else rank, f"{time.strftime('%H:%M:%S')} {text}")

    def _take_line(self, rank: int, text: str) -> None:
        self._journals[rank].append(text)
        self._context.display.line(rank, self._group.world_size, text)

    async def _keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            with contextlib.suppress(Genk8sError):
                await asyncio.to_thread(self._flush_logs)

    def _flush_logs(self) -> None:
        for journal in self._journals.values():
            journal.flush()

    def _record(self, cause: Cause, ending: Ending) -> None:
        try:
            self._attempt.end(cause, ending.failure)
            self._flush_logs()
        except Genk8sError as error:
            log.warning("The end of attempt %d was not recorded: %s", self._attempt.number, error)
