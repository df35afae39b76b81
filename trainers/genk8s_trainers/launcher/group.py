"""What a node does in every attempt, whatever it runs: deciding why it ends, and recording that and its log."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.launcher.display import Display
from genk8s_trainers.launcher.records import Records
from genk8s_trainers.launcher.rendezvous.client import RendezvousClient
from genk8s_trainers.launcher.rendezvous.protocol import Round, Start
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Ending
from genk8s_trainers.runs.causes import COMPLETE, FINAL, Cause, most_severe
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_RECORD_SECONDS = 2.0
"""How long a node waits for the store to take its failure, so that the next claim can judge it."""
_ROOT_CAUSE_SECONDS = 5.0
"""How long a node whose workers have lost their peers waits for another node to report the cause."""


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
    records: Records
    claiming: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    """Held while this node claims an attempt."""
    grace_seconds: float | None = None
    is_attended: bool = False
    """Whether a person has started this node from a shell."""
    is_submitted: bool = False
    """Whether the job has an id by which pods that start later ask for its outcome."""
    deadline: float | None = None
    """When workers that are still running are killed, on the monotonic clock."""

    @property
    def outcome(self) -> Outcome | None:
        return self.rendezvous.node_state.outcome or self.rendezvous.view.outcome

    async def end_job(self, outcome: Outcome) -> None:
        def record() -> None:
            if self.is_submitted or self.run.exists():
                self.run.record_outcome(self.rendezvous.node_state.job, outcome)

        try:
            await asyncio.to_thread(record)
        except (StoreError, UserError) as error:
            if outcome.message != str(error):
                log.warning("The end of the job was not recorded: %s", error)
        self.rendezvous.update(outcome=outcome)

    async def await_change(self) -> None:
        begun = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TICK_SECONDS):
                await self.changed.wait()
        if time.monotonic() - begun > 4 * _TICK_SECONDS:
            # This whole node was paused, so its workers get time to be heard before their silence is judged.
            await asyncio.sleep(2 * _TICK_SECONDS)
        self.changed.clear()

    def show(self, rank: int, world_size: int, text: str, stamp: str = "") -> None:
        """Print a rank's line, and keep it for its stored log."""
        self.records.add_line(rank, stamp + text)
        self.display.line(rank, world_size, text)

    async def flush(self, is_quiet: bool = False) -> None:
        try:
            await asyncio.to_thread(self.records.flush)
        except Genk8sError as error:
            if not is_quiet:
                log.warning("The run's record was not updated: %s", error)

    def ending_of(self, group: Round) -> Cause | None:
        """Why the round must end, if it must. The rendezvous may say so, or this node may have been asked to leave."""
        view, own = self.rendezvous.view, Cause.PREEMPTED if self.rendezvous.node_state.is_leaving else None
        if view.round is None or view.round.id != group.id:
            return Cause.NODE_LOST
        has_failed = view.outcome is not None and not view.outcome.succeeded
        return most_severe(view.round.ending, own, Cause.ERROR if has_failed else None)


class Group:
    def __init__(self, context: AgentContext, group: Round, start: Start) -> None:
        self.number: int | None = None
        """The attempt's, once it is claimed."""
        self._context, self._group, self._start = context, group, start
        own = context.rendezvous.node_state.member
        first_rank = sum(member.procs for member in group.members[: group.members.index(own)])
        self._ranks = range(first_rank, first_rank + own.procs)
        self._earlier_interruptions = context.rendezvous.interruptions
        self._cause: Cause | None = None
        self._failed: Ending | None = None
        self._peers_lost_at: float | None = None
        self._ending: Ending | None = None
        self._recording: asyncio.Task[None] | None = None
        context.records.log_in(None)
        self._tell_rendezvous(start=start)

    def note_claim(self, number: int) -> None:
        """The claim of an attempt in place may be taken at any time, even after its end."""
        self.number, context, group = number, self._context, self._group
        size, nodes = counted(group.world_size, "process", "processes"), counted(len(group.members), "node")
        log.info("Attempt %d of %s: %s on %s.", number, context.run.url, size, nodes)
        self._tell_rendezvous(start=dataclasses.replace(self._start, attempt=number))
        if (own := context.rendezvous.node_state.round) and own.id == group.id:
            context.records.log_in(number)
        self._note_end()
        context.changed.set()

    async def _conclude(self) -> Ending:
        assert self._cause is not None
        ending = self._failed if self._failed and self._cause not in COMPLETE else Ending(self._cause)
        self._ending = dataclasses.replace(ending, cause=self._cause)
        self._note_end()
        self._recording = asyncio.create_task(self._context.flush())
        if self._cause in FINAL or self._context.spec.is_script:
            await self._recording
        elif ending.failure:
            await asyncio.wait([self._recording], timeout=_RECORD_SECONDS)
        return self._ending

    def _note_end(self) -> None:
        if self.number and self._ending and self._ending.cause:
            self._context.records.add_end(self.number, self._ending.cause, self._ending.failure)

    def _decide_cause(self, endings: Sequence[Ending], is_broken: bool = False) -> None:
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
        self._tell_rendezvous(ending=self._cause, is_broken=is_broken)

    def _tell_rendezvous(self, **changes: Any) -> None:
        if (own := self._context.rendezvous.node_state.round) and own.id == self._group.id:
            self._context.rendezvous.update(round=dataclasses.replace(own, **changes))

    def _note_first_failure(self, endings: Iterable[Ending]) -> None:
        if self._failed is None and (failed := next((ending for ending in endings if ending.failure), None)):
            self._failed = failed
            if failed.failure and not failed.is_users_mistake:
                self._note(failed.failure.rank, f"error: {failed.failure.message}")

    def _note(self, rank: int | None, text: str) -> None:
        rank = self._ranks[0] if rank is None else rank
        self._context.show(rank, self._group.world_size, f"{time.strftime('%H:%M:%S')} {text}")


def listen(address: str, only_reserves: bool = False) -> socket.socket:
    """Open the socket of torch's TCPStore, which rank 0 inherits.

    The launcher binds it before it announces the port, so that no other program can take that port first. A script
    opens a socket of its own, which may share the port with one that does not listen.
    """
    try:
        family, *_, endpoint = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        if only_reserves:
            reserved = socket.socket(family)
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(endpoint)
            return reserved
        return socket.create_server(endpoint, family=family, backlog=4096)
    except OSError as error:
        raise UserError(f"{address} is not an address of this node ({error.strerror}). Correct --address.") from None
