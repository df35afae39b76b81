"""A node's part in one attempt: running its workers until all have ended, and recording how they did."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Iterable

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.launcher import worker_main
from genk8s_trainers.launcher.display import Display
from genk8s_trainers.launcher.rendezvous.client import RendezvousClient
from genk8s_trainers.launcher.rendezvous.protocol import Round, Start
from genk8s_trainers.launcher.worker_process import WorkerProcess
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.monitoring.phase_clock import Phase
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, Attempt, Ending
from genk8s_trainers.runs.causes import COMPLETE, FINAL, GRACEFUL, Cause, most_severe
from genk8s_trainers.runs.journal import Journal

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_ROOT_CAUSE_SECONDS = 5.0
"""How long a node whose workers have lost their peers waits for another node to report the cause."""
_ANSWER_SECONDS = 10.0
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


class WorkerGroup:
    def __init__(self, context: AgentContext, group: Round, start: Start) -> None:
        self._context, self._group = context, dataclasses.replace(group, start=start)
        self._start, self._attempt = start, Attempt(context.run.store, start.attempt)
        own = context.rendezvous.node_state.member
        first_rank = sum(member.procs for member in group.members[: group.members.index(own)])
        ranks = range(first_rank, first_rank + own.procs)
        self._workers = [WorkerProcess(rank, self._take_line, context.changed.set) for rank in ranks]
        self._journals: dict[int, Journal] = {rank: self._attempt.log_journal(rank) for rank in ranks}
        self._earlier_interruptions = context.rendezvous.interruptions
        self._cause: Cause | None = None
        self._failed: Ending | None = None
        self._peers_lost_at: float | None = None
        self._abandoned_at: float | None = None
        self._has_said_waiting = False

    @property
    def step(self) -> int | None:
        return max((worker.status.step for worker in self._workers if worker.status), default=None)

    @property
    def evaluation_errors(self) -> list[str]:
        status = self._workers[0].status
        return list(status.evaluation_errors.values()) if status else []

    async def run(self, listener: socket.socket | None) -> Ending:
        await self._start_workers(listener)
        flushing = asyncio.create_task(self._keep_flushing())
        while not (all(worker.has_exited for worker in self._workers) and self._cause):
            await self._context.await_change()
            await self._look_for_hangs()
            self._decide_cause()
            self._give_orders()
            self._show()
        flushing.cancel()
        self._context.exporter.forget_ranks()
        self._context.display.close()
        ending = self._failed if self._failed and self._cause not in COMPLETE else Ending(self._cause)
        await asyncio.to_thread(self._record, self._cause, ending)
        return dataclasses.replace(ending, cause=self._cause)

    async def _start_workers(self, listener: socket.socket | None) -> None:
        spec = self._context.spec
        for local_rank, worker in enumerate(self._workers):
            assignment = worker_main.Assignment(
                family=spec.family.reference,
                code=self._context.code,
                config=self._start.config,
                out=spec.out,
                attempt=self._start.attempt,
                rank=worker.rank,
                world_size=self._group.world_size,
                local_rank=local_rank,
                local_size=len(self._workers),
                first_address=self._group.members[0].address,
                first_port=self._start.port,
            )
            await worker.start(assignment, listener if worker.rank == 0 else None)
        if listener:
            listener.close()

    async def _look_for_hangs(self) -> None:
        running = [worker for worker in self._workers if not worker.has_exited]
        hung = [worker for worker in running if worker.hangs(self._context.spec.config.recovery)]
        # Once the attempt has broken off, only a rank that is saving is waited for, so only it can hang.
        hung = [worker for worker in hung if self._abandoned_at is None or worker.phase == Phase.LEAVING]
        if hung:
            # A rank that waits for the others is only a victim, so blame one that does not, and of those the longest
            # silent.
            worker = min(hung, key=lambda worker: (worker.phase == Phase.COMMUNICATION, -worker.silent_seconds))
            has_reported = worker.ending is not None
            failure = await worker.declare_hung()
            if has_reported:
                log.warning("%s", failure.message)

    def _decide_cause(self) -> None:
        endings = [worker.ending for worker in self._workers if worker.ending]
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

    def _give_orders(self) -> None:
        now, deadline = time.monotonic(), self._context.deadline
        # After an orderly cause all ranks can still save together. After any other, the group is broken.
        if self._cause and self._cause not in (*GRACEFUL, *FINAL):
            self._abandoned_at = self._abandoned_at or now
        for worker in self._workers:
            if self._abandoned_at:
                worker.order(worker_main.ABANDON)
                if worker.phase != Phase.LEAVING and now - self._abandoned_at > _ANSWER_SECONDS:
                    worker.kill()
            elif self._cause in GRACEFUL:
                worker.order(worker_main.LEAVE if self._context.rendezvous.node_state.is_leaving else worker_main.STOP)
            if deadline and now >= deadline:
                worker.kill()

    def _show(self) -> None:
        for worker in self._workers:
            if worker.status:
                self._context.exporter.update(worker.status, worker.idle_seconds)
        if status := self._workers[0].status:
            self._context.display.progress(status)
            if self._cause and status.checkpoint["is_waiting"] and not self._has_said_waiting:
                self._has_said_waiting = True
                ended = f"Attempt {self._attempt.number} ended: {self._cause.replace('_', ' ')}"
                log.warning("%s. Its workers keep step %d until the store takes it.", ended, status.step)

    def _note(self, rank: int | None, text: str) -> None:
        self._take_line(self._workers[0].rank if rank is None else rank, f"{time.strftime('%H:%M:%S')} {text}")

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
