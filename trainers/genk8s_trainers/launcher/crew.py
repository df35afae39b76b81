"""A node's workers. They outlive a round, and between two rounds this decides whether they stay, save or go."""

import asyncio
import dataclasses
import logging
import tempfile
import time
import uuid
from collections.abc import Sequence

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.launcher.claims import Kept
from genk8s_trainers.launcher.group import AgentContext, listen
from genk8s_trainers.launcher.orders import Assignment, Commission, Order
from genk8s_trainers.launcher.rendezvous.protocol import Round
from genk8s_trainers.launcher.worker_process import WorkerProcess
from genk8s_trainers.runs.causes import FAULTS, Cause

log = logging.getLogger(__name__)

_MOST_FAILED_WARM_UPS = 3
_MOST_FRUITLESS_FAULTS = 2
"""After this many faults in a row without a step, the cause may lie in any process, so none is kept."""


class Crew:
    def __init__(self, context: AgentContext, world_sizes: Sequence[int]) -> None:
        self.workers: list[WorkerProcess] = []
        self.port = 0
        """Where its first worker serves torch's key-value store when it is rank 0."""
        self.round_id: str | None = None
        self.last_cause: Cause | None = None
        self.last_fault: str | None = None
        self.fruitless_faults = 0
        self._left_at = time.time()
        self._context, self._world_sizes = context, list(world_sizes)
        self._world_size, self._interruptions = 1, 0
        self._doubted_step: int | None = None
        self._failed_warm_ups = 0
        self._folder = tempfile.TemporaryDirectory(prefix="genk8s-node-")
        self._has_said_waiting = False

    @property
    def is_sharded(self) -> bool:
        return self._context.spec.config.train.shard

    @property
    def step(self) -> int | None:
        return max((worker.status.step for worker in self.workers if worker.status), default=None)

    @property
    def kept_step(self) -> int | None:
        """The newest step from which one of its workers can go on."""
        steps = (worker.standing.step for worker in self._holders() if worker.standing and self._may_stay(worker))
        return max((step for step in steps if step is not None), default=None)

    @property
    def kept(self) -> Kept:
        return Kept(self.kept_step or 0, self._left_at)

    def offer(self) -> dict[str, bool]:
        """What the rendezvous needs to know of the workers between two rounds."""
        keeps, standings = self.kept_step is not None, [worker.standing for worker in self.workers]
        is_warm = bool(standings) and all(each and each.is_warm for each in standings)
        return {
            "keeps_state": keeps,
            "is_warm": keeps or (is_warm and all(map(self._may_stay, self.workers))),
            "is_settling": any(worker.has_served and not worker.has_exited for worker in self._unfit()),
        }

    def enter(self, group: Round) -> None:
        """This node is a member of the round, whether or not its workers get to take part."""
        self.round_id, self._has_said_waiting = group.id, False

    async def make_ready(self, group: Round) -> None:
        """Replace the workers that cannot take part. A round that starts from the store gets only new ones."""
        self.watch_rendezvous()
        await self._replace(self._unfit() if group.is_in_place else self.workers)
        self._doubted_step = None

    def assign(self, group: Round, ranks: range, port: int, attempt: int | None) -> None:
        self._world_size = group.world_size
        first = group.members[0].address
        for worker, rank in zip(self.workers, ranks, strict=True):
            details = (group.id, first, port, group.is_in_place, attempt, self.last_cause, self.last_fault)
            worker.assign(Assignment(rank, group.world_size, *details))

    def note_ending(self, cause: Cause, fault: str | None, has_stepped: bool) -> None:
        self.last_cause, self.last_fault, self._left_at = cause, fault, time.time()
        self.fruitless_faults = 0 if has_stepped else self.fruitless_faults + (cause in FAULTS)

    def watch_rendezvous(self) -> None:
        """Doubt the state from each break in the connection, until the group has shown that it still trains.

        The others may have gone on without this node meanwhile, and their abort may have left garbage in its sums.
        """
        rendezvous, step = self._context.rendezvous, self.step or 0
        if not rendezvous.is_connected or rendezvous.interruptions != self._interruptions:
            self._interruptions, self._doubted_step = rendezvous.interruptions, step
        elif self._doubted_step is not None and step >= self._doubted_step + 2:
            self._doubted_step = None

    async def tend(self, must_go: bool = False) -> None:
        """Call it at every change while this node is in no round."""
        context, view = self._context, self._context.rendezvous.view
        self.watch_rendezvous()
        for worker in self.workers:
            if not worker.has_exited and worker.hangs(context.spec.config.recovery):
                await worker.declare_hung()
                worker.kill()
        is_passed = view.round is not None and view.round.id != self.round_id
        if context.rendezvous.is_connected and context.rendezvous.node_state.member.node in view.relieved:
            is_passed = True
        # The claim that is under way would fence a save off.
        if not (is_passed or (context.rendezvous.is_connected and view.goes_on) or context.claiming.locked()):
            for worker in self._holders():
                worker.order(Order.SAVE)
            self.send_off(self.workers if must_go else self._unfit())
        elif is_passed and must_go:
            self.send_off(self.workers)
        if must_go:
            self.hurry()
        self.say_if_waiting()

    async def stand_by(self, running: Round) -> None:
        """Have new workers build and compile while the others train."""
        procs, most = self._context.rendezvous.node_state.member.procs, self._world_sizes[-1]
        if self.workers and not any(worker.has_served or worker.ending for worker in self.workers):
            return
        failures = (worker.ending.failure for worker in self.workers if worker.ending and not worker.has_served)
        if failed := next(filter(None, failures), None):
            self._failed_warm_ups += 1
            if self._failed_warm_ups >= _MOST_FAILED_WARM_UPS:
                raise Genk8sError(f"This node could not get ready to join: {failed.message}")
            log.warning("%s", failed.message)
        await self._replace(self.workers)
        self._world_size, self._doubted_step, self.fruitless_faults = min(running.world_size + procs, most), None, 0
        for rank, worker in enumerate(self.workers, self._world_size - procs):
            worker.warm_up(rank, self._world_size)

    def send_off(self, workers: Sequence[WorkerProcess]) -> None:
        for worker in workers:
            worker.order(Order.EXIT) if worker.has_served else worker.kill()

    def hurry(self) -> None:
        deadline = self._context.deadline
        for worker in self.workers:
            worker.kill() if deadline and time.monotonic() >= deadline else worker.order(Order.HURRY)

    def say_if_waiting(self) -> None:
        for status in (worker.status for worker in self.workers if not worker.has_exited):
            if status and status.checkpoint["is_waiting"] and not self._has_said_waiting:
                self._has_said_waiting = True
                log.warning("The workers keep step %d until the store takes it.", status.step)

    async def dismiss(self) -> None:
        """End the workers, once their last step is safe."""
        while not all(worker.has_exited for worker in self.workers):
            await self.tend(must_go=True)
            self._context.rendezvous.update(keeps_state=False, is_settling=True)
            await self._context.await_change()
        self._context.rendezvous.update(**self.offer())

    def close(self) -> None:
        self.kill()
        self._folder.cleanup()

    def kill(self) -> None:
        for worker in self.workers:
            worker.kill()

    def _may_stay(self, worker: WorkerProcess) -> bool:
        is_doubted = self._doubted_step is not None or self.fruitless_faults == _MOST_FRUITLESS_FAULTS
        can_go_on = all(each.can_go_on for each in self.workers) if self.is_sharded else worker.can_go_on
        return can_go_on and not (worker.has_served and is_doubted)

    def _holders(self) -> list[WorkerProcess]:
        """The workers that hold a finished step. Those that share a model do so only all together."""
        steps = {worker: worker.standing.step if worker.standing else None for worker in self.workers}
        is_torn = self.is_sharded and len(set(steps.values())) > 1
        return [worker for worker, step in steps.items() if step is not None and not is_torn]

    def _unfit(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers if not self._may_stay(worker)]

    async def _replace(self, old: Sequence[WorkerProcess]) -> None:
        for worker in old:
            worker.kill()
        # A new worker needs the memory that the old one holds on its GPU.
        await asyncio.gather(*(worker.wait() for worker in old))
        procs, kept = self._context.rendezvous.node_state.member.procs, dict(enumerate(self.workers))
        meeting_file = f"{self._folder.name}/{uuid.uuid4().hex}"
        self.workers = [
            kept[place] if place in kept and kept[place] not in old else await self._start(place, procs, meeting_file)
            for place in range(procs)
        ]

    async def _start(self, local_rank: int, procs: int, meeting_file: str) -> WorkerProcess:
        context, spec, own = self._context, self._context.spec, self._context.rendezvous.node_state
        settings = dataclasses.asdict(spec.config)
        commission = Commission(
            own.job,
            spec.family.reference,
            context.code,
            settings,
            spec.out,
            self._world_sizes,
            local_rank,
            procs,
            own.member.address,
            meeting_file,
        )
        worker = WorkerProcess(lambda rank, text: context.show(rank, self._world_size, text), context.changed.set)
        has_keyboard = context.is_attended and self._world_sizes == [1]
        if local_rank:
            await worker.start(commission, None, has_keyboard)
            return worker
        with listen(own.member.address) as listener:
            self.port = listener.getsockname()[1]
            await worker.start(commission, listener, has_keyboard)
        return worker
