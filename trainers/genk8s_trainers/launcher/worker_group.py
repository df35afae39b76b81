"""A node's part in one attempt of a family: directing its workers until all have reported."""

import time

from genk8s_trainers.launcher.crew import Crew
from genk8s_trainers.launcher.group import AgentContext, Group
from genk8s_trainers.launcher.node_health import NodeHealth
from genk8s_trainers.launcher.orders import Order
from genk8s_trainers.launcher.rendezvous.protocol import Round, Start
from genk8s_trainers.launcher.worker_process import WAITING_PHASES
from genk8s_trainers.runs.attempts import Ending
from genk8s_trainers.runs.causes import FINAL, GRACEFUL, Cause
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS

_REPORT_SECONDS = 30.0
"""How long a worker has to report once its group has broken."""
_CLAIM_SECONDS = 2.0
"""A round that ends sooner than this waits for its claim, so that its cause is recorded and counts."""
_VERDICT_SECONDS = 1.0
"""How long a node that must leave waits for the rendezvous to say whether the others go on."""


class WorkerGroup(Group):
    def __init__(self, context: AgentContext, group: Round, start: Start, crew: Crew, health: NodeHealth) -> None:
        super().__init__(context, group, start)
        self._crew, self._workers, self._health = crew, list(crew.workers), health
        self._begun = time.monotonic()
        self._stopping_at: float | None = None
        self._broken_at: float | None = None
        self._is_assigned = self._has_stepped = False

    @property
    def step(self) -> int | None:
        return self._crew.step

    @property
    def evaluation_errors(self) -> list[str]:
        status = self._workers[0].status
        return list(status.evaluation_errors.values()) if status else []

    async def run(self) -> Ending:
        self._crew.assign(self._group, self._ranks, self._start.port, self.number)
        self._is_assigned = True
        while not await self._review():
            await self._context.await_change()
        assert self._cause
        self._context.exporter.forget_ranks()
        self._context.display.close()
        failure = self._failed.failure if self._failed else None
        self._crew.note_ending(self._cause, failure.message if failure else None, self._has_stepped)
        if self._cause in FINAL:
            self._crew.send_off(self._workers)
            while not all(worker.has_exited for worker in self._workers):
                await self._context.await_change()
                await self._crew.tend()
                self._enforce_deadline()
        return await self._conclude()

    def note_claim(self, number: int) -> None:
        super().note_claim(number)
        if self._is_assigned and self._crew.round_id == self._group.id:
            for worker in self._workers:
                worker.order(Order.CLAIMED, attempt=number)

    async def _review(self) -> bool:
        """Act on all that has happened, and say whether this node's part is over."""
        current = self._context.rendezvous.view.round
        if not self.number and current and current.id == self._group.id and current.start and current.start.attempt:
            self.note_claim(current.start.attempt)
        self._crew.watch_rendezvous()
        await self._look_for_hangs()
        is_broken = any(worker.ending and not worker.is_orderly for worker in self._workers)
        self._decide_cause([worker.ending for worker in self._workers if worker.ending], is_broken)
        self._give_orders()
        self._health.watch(self._workers)
        self._show()
        patience = STORE_PATIENCE_SECONDS if self._cause in FINAL else _CLAIM_SECONDS
        is_claimed = self.number or time.monotonic() - self._begun > patience
        return bool(self._cause and is_claimed and all(worker.has_reported for worker in self._workers))

    async def _look_for_hangs(self) -> None:
        running = [worker for worker in self._workers if not worker.has_exited]
        hung = [worker for worker in running if worker.hangs(self._context.spec.config.recovery)]
        if hung and self._broken_at:
            # Once the group has broken, nobody is to blame any more, and only a frozen process is not waited for.
            for worker in hung:
                if worker.is_frozen and worker.can_go_on:
                    self._note(worker.rank, f"warning: Rank {worker.rank} does not answer either, and is replaced.")
                if worker.is_frozen:
                    worker.kill()
        elif hung:
            # A rank that waits for the others is only a victim, so blame one that does not, and of those the longest
            # silent.
            await min(hung, key=lambda worker: (worker.phase in WAITING_PHASES, -worker.silent_seconds)).declare_hung()

    def _give_orders(self) -> None:
        now, rendezvous = time.monotonic(), self._context.rendezvous
        current, own = rendezvous.view.round, rendezvous.node_state.round
        is_current = current is not None and current.id == self._group.id
        # After an orderly cause all ranks can still end a step together. After any other, the group is broken.
        is_fault = self._cause is not None and self._cause not in (*GRACEFUL, *FINAL)
        if is_fault or (own and own.is_broken) or (current and current.is_broken) or not is_current:
            self._broken_at = self._broken_at or now
        if self._broken_at:
            # Workers that share a model with one that has failed may wait for it in a collective that never ends.
            is_stuck = self._crew.is_sharded and not all(worker.can_go_on for worker in self._workers)
            for worker in (worker for worker in self._workers if not worker.has_reported):
                is_late = now - self._broken_at > _REPORT_SECONDS
                worker.kill() if is_late else worker.order(Order.GIVE_UP if is_stuck else Order.BREAK)
        elif self._cause in GRACEFUL and current:
            self._stopping_at = self._stopping_at or now
            is_known = rendezvous.is_connected and current.ending is not None
            if is_known or not rendezvous.is_connected or now - self._stopping_at > _VERDICT_SECONDS:
                must_save = not (is_known and rendezvous.view.goes_on)
                must_hurry = self._cause == Cause.PREEMPTED or rendezvous.node_state.is_leaving
                for worker in self._workers:
                    worker.order(Order.STOP, must_save=must_save, must_hurry=must_hurry)
        self._enforce_deadline()

    def _enforce_deadline(self) -> None:
        if self._context.rendezvous.node_state.is_leaving:
            self._crew.hurry()

    def _show(self) -> None:
        for worker in self._workers:
            if worker.status:
                self._context.exporter.update(worker.status, worker.idle_seconds)
                self._has_stepped |= worker.status.has_stepped
        if status := self._workers[0].status:
            self._context.display.progress(status)
        self._crew.say_if_waiting()
