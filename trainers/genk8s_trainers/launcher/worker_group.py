"""A node's part in one attempt of a family: running its workers until all have ended."""

import logging
import socket
import time

from genk8s_trainers.launcher import worker_main
from genk8s_trainers.launcher.group import ANSWER_SECONDS, AgentContext, Group
from genk8s_trainers.launcher.rendezvous.protocol import Round, Start
from genk8s_trainers.launcher.worker_process import WorkerProcess
from genk8s_trainers.monitoring.phase_clock import Phase
from genk8s_trainers.runs.attempts import Ending
from genk8s_trainers.runs.causes import FINAL, GRACEFUL

log = logging.getLogger(__name__)


class WorkerGroup(Group):
    def __init__(self, context: AgentContext, group: Round, start: Start) -> None:
        super().__init__(context, group, start)
        self._workers = [WorkerProcess(rank, self._take_line, context.changed.set) for rank in self._ranks]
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
        async with self._flushing():
            while not (all(worker.has_exited for worker in self._workers) and self._cause):
                await self._context.await_change()
                await self._look_for_hangs()
                self._decide_cause([worker.ending for worker in self._workers if worker.ending])
                self._give_orders()
                self._show()
        self._context.exporter.forget_ranks()
        self._context.display.close()
        return await self._conclude()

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
            await worker.start(assignment, listener if worker.rank == 0 else None, self._has_keyboard)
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

    def _give_orders(self) -> None:
        now, deadline = time.monotonic(), self._context.deadline
        # After an orderly cause all ranks can still save together. After any other, the group is broken.
        if self._cause and self._cause not in (*GRACEFUL, *FINAL):
            self._abandoned_at = self._abandoned_at or now
        for worker in self._workers:
            if self._abandoned_at:
                worker.order(worker_main.ABANDON)
                if worker.phase != Phase.LEAVING and now - self._abandoned_at > ANSWER_SECONDS:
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
