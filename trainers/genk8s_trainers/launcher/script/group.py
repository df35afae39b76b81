"""A node's part in one attempt of a script: restoring its output, running its ranks, and storing what they leave."""

import asyncio
import logging
import signal
import time

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family.script import OUTPUT_VARIABLE, ScriptConfig, with_output_folder
from genk8s_trainers.launcher.group import AgentContext, Group
from genk8s_trainers.launcher.rendezvous.protocol import Round, Start
from genk8s_trainers.launcher.script.committer import begin_version
from genk8s_trainers.launcher.script.environment import torchrun_environment
from genk8s_trainers.launcher.script.folder import OutputFolder
from genk8s_trainers.launcher.script.keeper import OutputKeeper
from genk8s_trainers.launcher.script.rank import Rank
from genk8s_trainers.runs.attempts import Ending, Failure
from genk8s_trainers.runs.causes import GRACEFUL, RESTARTS, Cause
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS
from genk8s_trainers.runs.output import Output, Version
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

_SAVE_SECONDS = 10.0
"""How long SIGTERM is held back while a save is under way, at most."""
_USUAL_GRACE_SECONDS = 120.0
_ANSWER_SECONDS = 10.0
"""How long a rank has to exit once the attempt has broken off."""
_SILENCE_SECONDS = 30.0
_FREEZING_SECONDS = 0.05
_STORE_TRIES = 30
"""The last upload is given up after this many times `checkpoint.retry_seconds`."""


class ScriptGroup(Group):
    def __init__(self, context: AgentContext, group: Round, start: Start, folder: OutputFolder) -> None:
        super().__init__(context, group, start)
        assert isinstance(context.spec.config, ScriptConfig)
        self._config, self._folder, self._output = context.spec.config, folder, Output(context.run.store)
        self._own = context.rendezvous.node_state.member
        self._node = group.members.index(self._own)
        self._processes = [Rank(rank, self._take_line, context.changed.set) for rank in self._ranks]
        self._has_keyboard = context.is_attended and group.world_size == 1
        self._stop_by: float | None = None
        self._kill_at: float | None = None
        self._job_restarts = self._earlier_failures = 0
        self._restarts: dict[str, float] = {}
        self.version = Version()
        """The newest version of the output that this node knows."""

    async def run(self) -> Ending:
        try:
            is_ready = await self._restore()
        except (Genk8sError, OSError) as error:
            self._fail(Failure(f"The output could not be restored: {error}"))
        else:
            if is_ready:
                await self._run_script()
        return await self._conclude()

    async def _restore(self) -> bool:
        """False if the attempt ended first."""
        number, base = self.number, None
        assert number, "the attempt of a script is claimed before it begins"
        if self._node == 0:
            base = await asyncio.to_thread(begin_version, self._output, number)
        while base is None and self._cause is None:
            if (base := await asyncio.to_thread(self._output.read, Version(number).key)) is None:
                await self._context.await_change()
                self._decide_cause([])
        if base:
            self.version = base
            await asyncio.to_thread(self._folder.restore, self._output, base.files)
            earlier = [each for each in await asyncio.to_thread(self._context.run.attempts) if each.number < number]
            self._job_restarts = sum(each.claim.job == self._context.rendezvous.node_state.job for each in earlier)
            self._restarts = {cause: sum(each.cause == cause for each in earlier) for cause in RESTARTS}
            self._earlier_failures = sum(each.progress.checkpoint_failures for each in earlier)
        self._decide_cause([])
        return self._cause is None

    async def _run_script(self) -> None:
        nodes, settle = len(self._group.members), self._config.output.settle_seconds
        keeper = OutputKeeper(self._output, self._folder, self.version, self._processes, self._node, nodes, settle)
        await self._start_ranks()
        keeper.start()
        try:
            while not all(rank.has_exited for rank in self._processes):
                await self._review(keeper)
                await self._give_orders(keeper)
            await asyncio.to_thread(keeper.end)
            is_stored = await self._await_storing(keeper)
        finally:
            await asyncio.to_thread(keeper.close)
        if not is_stored and not keeper.is_superseded:
            message = f"The output was not stored. {keeper.error or 'There was no time left.'}"
            message += f" This node's files are in {self._folder.set_aside()}."
            if self._cause is None:
                self._fail(Failure(message), is_fatal=True)
            else:
                log.warning("%s", message)

    async def _start_ranks(self) -> None:
        spec, job = self._context.spec, self._context.rendezvous.node_state.job
        restored = counted(len(self.version.files), "file")
        log.info("Starting %s. %s is %s, with %s.", spec.family.name, OUTPUT_VARIABLE, self._folder.path, restored)
        command = [spec.family.reference, *with_output_folder(self._config.args, self._folder.path)]
        restarts = self._job_restarts, self._config.recovery.max_failures
        for local_rank, rank in enumerate(self._processes):
            environment = torchrun_environment(self._group, self._own, local_rank, self._start.port, job, *restarts)
            await rank.start(command, environment | {OUTPUT_VARIABLE: str(self._folder.path)}, self._has_keyboard)

    async def _review(self, keeper: OutputKeeper) -> None:
        await self._context.await_change()
        # Whatever fails once the attempt has to end is a consequence, however the script words it.
        failed = [] if self._cause else [rank for rank in self._processes if rank.ending]
        endings = [rank.ending for rank in sorted(failed, key=lambda rank: rank.failed_at) if rank.ending]
        if self._context.ending_of(self._group):
            endings = []
        self._decide_cause([*endings, *([Ending(Cause.SUPERSEDED)] if keeper.is_superseded else [])])
        self.version = keeper.version or self.version
        self._context.exporter.update_script(
            {
                "world_size": self._group.world_size,
                "restarts_total": self._restarts,
                "checkpoint_failures_total": self._earlier_failures + keeper.failures,
                "checkpoint_size_bytes": keeper.version.size if keeper.version else None,
            }
        )

    async def _give_orders(self, keeper: OutputKeeper) -> None:
        now, context = time.monotonic(), self._context
        if context.deadline and now >= context.deadline:
            self._signal(signal.SIGKILL)
        if self._cause is None:
            return
        grace = context.grace_seconds or _USUAL_GRACE_SECONDS
        self._stop_by = self._stop_by or now + min(_SAVE_SECONDS, grace / 4)
        if self._kill_at is None:
            if (keeper.is_quiet or now >= self._stop_by) and all(rank.has_started for rank in self._processes):
                await self._terminate(keeper, may_wait=now < self._stop_by, grace=grace)
        elif self._cause not in GRACEFUL:
            # The group is broken, so its ranks cannot save together.
            self._kill_at = min(self._kill_at, now + _ANSWER_SECONDS)
        if self._kill_at and now >= self._kill_at:
            self._signal(signal.SIGKILL)

    async def _terminate(self, keeper: OutputKeeper, may_wait: bool, grace: float) -> None:
        # The ranks are frozen for the last look, so that none begins a save between that and the signal.
        self._signal(signal.SIGSTOP)
        await asyncio.sleep(_FREEZING_SECONDS)
        if (is_at_rest := await asyncio.to_thread(keeper.is_at_rest_now)) or not may_wait:
            self._kill_at = time.monotonic() + grace
            for rank in self._processes:
                rank.terminate(is_at_rest)
        self._signal(signal.SIGCONT)

    async def _await_storing(self, keeper: OutputKeeper) -> bool:
        """Wait until the attempt has a cause, and this node has stored what it can. False if it had to give up."""
        patience = min(STORE_PATIENCE_SECONDS, _STORE_TRIES * self._config.checkpoint.retry_seconds)
        well_at = time.monotonic()
        while True:
            await self._review(keeper)
            now, deadline = time.monotonic(), self._context.deadline
            if keeper.have_all_finished:
                self._decide_cause([Ending(Cause.FINISHED)])
            is_waiting = not keeper.is_done and self._cause != Cause.NODE_LOST
            is_waiting &= now - keeper.heard_at < _SILENCE_SECONDS
            if self._cause and keeper.has_done_its_share and not is_waiting and not self._may_yet_finish(keeper):
                self.version = keeper.version or self.version
                return True
            well_at = well_at if keeper.error else now
            if keeper.is_superseded or now - well_at > patience or (deadline and now >= deadline):
                return keeper.has_done_its_share and self._cause is not None

    def _may_yet_finish(self, keeper: OutputKeeper) -> bool:
        """Whether the last version was committed since this node last looked."""
        return keeper.have_all_finished and self._cause != Cause.FINISHED

    def _signal(self, number: int) -> None:
        for rank in self._processes:
            rank.signal(number)

    def _fail(self, failure: Failure, is_fatal: bool = False) -> None:
        self._decide_cause([Ending(Cause.ERROR, failure, is_fatal=is_fatal)])

    def _note(self, rank: int | None, text: str) -> None:
        self._take_line(self._ranks[0] if rank is None else rank, text)

    def _take_line(self, rank: int, text: str) -> None:
        # The stored logs of the ranks are merged by the time at the start of each line.
        self._context.show(rank, self._group.world_size, text, stamp=time.strftime("%H:%M:%S "))
