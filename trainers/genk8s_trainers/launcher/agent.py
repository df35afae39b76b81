"""The agent of one node. It joins round after round, until the job has ended or the node is asked to leave.

A round is one group of nodes, chosen by the rendezvous. Its first member claims an attempt in the run. A round in place
trains meanwhile, and any other waits for the claim.
"""

import asyncio
import contextlib
import dataclasses
import ipaddress
import logging
import math
import signal
import socket
import time
import uuid
from collections.abc import Callable

from genk8s_trainers import __version__
from genk8s_trainers.config.values import as_json
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.launcher.claims import Claims
from genk8s_trainers.launcher.crew import Crew
from genk8s_trainers.launcher.display import Display
from genk8s_trainers.launcher.group import AgentContext, listen
from genk8s_trainers.launcher.limits import check_limits
from genk8s_trainers.launcher.node_health import NodeHealth
from genk8s_trainers.launcher.records import Records
from genk8s_trainers.launcher.rendezvous.client import RendezvousClient
from genk8s_trainers.launcher.rendezvous.protocol import LONGEST_SILENCE_SECONDS, Member, NodeState, Round, Start
from genk8s_trainers.launcher.rendezvous.server import RendezvousServer
from genk8s_trainers.launcher.script.folder import OutputFolder, output_folder
from genk8s_trainers.launcher.script.group import ScriptGroup
from genk8s_trainers.launcher.worker_group import WorkerGroup
from genk8s_trainers.launcher.worker_main import Probe
from genk8s_trainers.launcher.worker_process import run_probe
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, Ending
from genk8s_trainers.runs.causes import COMPLETE, Cause
from genk8s_trainers.runs.claiming import check_same_code
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.pod import machine_name
from genk8s_trainers.utils.process import (
    allow_many_open_files,
    check_process_count,
    expect_more_threads_than_cores,
    set_environment_defaults,
    stop_signals,
)

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_OUTCOME_POLL_SECONDS = 5.0
_SHORTEST_SILENCE_SECONDS = 3.0


@dataclasses.dataclass
class AgentOptions:
    """How this node takes part in its job. The defaults are a laptop's."""

    procs: int | None = 1
    """None means one process for each GPU."""
    gpus: int = 0
    """The GPUs that the job asked for on each node."""
    min_nodes: int = 1
    max_nodes: int = 1
    rendezvous: tuple[str, int] | None = None
    address: str | None = None
    job: str | None = None
    name: str | None = None
    grace_seconds: float | None = None
    always_name_ranks: bool = False
    is_attended: bool = False
    """Whether a person waits for it, who can use a debugger and mend an error sooner than a retry would."""
    code: PinnedCode | None = None
    """By default the code as it is now. A sweep gives all its trials the same."""
    on_leave: Callable[[], None] = lambda: None
    """Called when the node is asked to leave, also if the job then still ends."""


def launch(spec: RunSpec, options: AgentOptions) -> Outcome | None:
    """How the job ended, or None if this node was asked to leave before that."""
    allow_many_open_files()
    set_environment_defaults()
    if spec.config.train.exact and (options.procs or 1) > 1:
        expect_more_threads_than_cores()
    with contextlib.closing(_Agent(spec, options)) as agent:
        return asyncio.run(agent.run())


class _Agent:
    def __init__(self, spec: RunSpec, options: AgentOptions) -> None:
        self._spec, self._options = spec, options
        self._job = options.job or uuid.uuid4().hex
        address = options.address or ("" if options.rendezvous else LOOPBACK)
        member = Member(f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}", address, 0, time.time(), "", machine_name())
        silence = min(max(spec.config.recovery.hang_seconds, _SHORTEST_SILENCE_SECONDS), LONGEST_SILENCE_SECONDS)
        # A job of one node cannot lose that node, however long its machine sleeps.
        silence = silence if options.rendezvous else math.inf
        self._most_nodes = max(options.min_nodes, options.max_nodes - spec.config.recovery.spare_nodes)
        node_state = NodeState(self._job, member, options.min_nodes, self._most_nodes, silence)
        changed = asyncio.Event()
        self._rendezvous = RendezvousClient(node_state, changed)
        exporter, display = Exporter(spec, options.name), Display(options.always_name_ranks, not spec.is_script)
        run, code = spec.open_run(), options.code or spec.family.pin_code()
        self._context = AgentContext(spec, code, run, self._rendezvous, changed, exporter, display, Records(run.store))
        self._context.grace_seconds, self._context.is_attended = options.grace_seconds, options.is_attended
        self._context.is_submitted = options.job is not None
        self._folder: OutputFolder | None = None
        self._last_error: tuple[str, int] | None = None
        self._rounds_joined: set[str] = set()
        self._crew: Crew | None = None
        self._claims, self._health = Claims(self._context), NodeHealth(self._context)
        self._has_diverged = False
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> Outcome | None:
        for number in stop_signals(signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._leave, number)
        if self._options.job and (outcome := await asyncio.to_thread(self._context.run.outcome, self._job)):
            return outcome
        if not await self._get_ready():
            return None
        with self._context.run.leases.held(self._job), contextlib.ExitStack() as stack:
            if self._spec.is_script:
                self._folder = stack.enter_context(output_folder(self._context.run.url))
            self._context.exporter.serve(_metrics_host(self._options))
            self._connect()
            self._tasks.append(asyncio.create_task(self._keep_flushing()))
            if self._crew:
                stack.callback(self._crew.close)
            while group := await self._next_round():
                await self._join_round(group)
            if self._crew:
                await self._crew.dismiss()
            await self._context.flush()
            # Let the last message go out, so that the rendezvous does not take this node for lost.
            await asyncio.sleep(0)
        if self._has_diverged:
            await asyncio.to_thread(self._context.exporter.await_scrape)
        return self._context.outcome

    def close(self) -> None:
        self._context.exporter.close()

    def _leave(self, number: int) -> None:
        grace = self._options.grace_seconds
        self._options.on_leave()
        if not self._rendezvous.node_state.is_leaving:
            log.info("Saving and leaving.%s", " Press Ctrl-C again to leave at once." * (number == signal.SIGINT))
            self._context.deadline = None if grace is None else time.monotonic() + grace
            self._rendezvous.update(is_leaving=True)
        elif number == signal.SIGINT:
            self._context.deadline = time.monotonic()
        self._context.changed.set()

    async def _get_ready(self) -> bool:
        """Find every mistake that can be found before anything is written. False if asked to leave meanwhile."""
        spec, options, run, code = self._spec, self._options, self._context.run, self._context.code
        spec.fit_to_job(options.max_nodes * (options.procs or 1))
        check_process_count(options.procs or 1)
        check_limits(spec.config, options.procs or 1, may_use_rdma=options.gpus > 0 and options.max_nodes > 1)
        await asyncio.to_thread(spec.check, run, self._job)
        own = [record for record in await asyncio.to_thread(run.attempts) if record.claim.job == self._job]
        check_same_code(own, code.digests)
        if options.rendezvous:
            await self._health.recall()
        if (gpus := await self._probe(resumed=None if own else spec.out)) is None:
            return False
        procs = options.procs or max(1, gpus)
        if 0 < gpus < procs:
            raise UserError(f"{procs} processes need as many GPUs, and there are {gpus}. Lower --procs.")
        spec.fit_to_job(options.max_nodes * procs, gpus > 0)
        if not spec.is_script:
            self._crew = Crew(self._context, range(options.min_nodes * procs, self._most_nodes * procs + 1, procs))
            self._rendezvous.update(**self._crew.offer())
        kind = f"genk8s {__version__} and code {code.digest} on {'GPUs' if gpus else 'CPUs'}"
        kind += f", sharded over {procs}" * spec.config.train.shard
        self._rendezvous.update(member=dataclasses.replace(self._rendezvous.node_state.member, procs=procs, kind=kind))
        return True

    async def _probe(self, resumed: str | None = None, may_compute: bool = True) -> int | None:
        family, config = self._spec.family.reference, self._spec.config
        options = self._options
        if self._spec.is_script and options.procs and not options.gpus:
            return 0
        details = (options.gpus, resumed, options.procs, may_compute)
        probe = Probe(family, self._context.code, dataclasses.asdict(config), *details)
        patience, has_keyboard = config.recovery.long_hang_seconds, options.is_attended and options.procs in (None, 1)
        found = await run_probe(probe, patience, lambda: self._rendezvous.node_state.is_leaving, has_keyboard)
        if found is None:
            return None
        gpus, check = found
        await self._health.note_check(check)
        return gpus

    def _connect(self) -> None:
        # A job of one node runs its own rendezvous, so that it takes the same path as a job of many.
        endpoint = self._options.rendezvous
        if endpoint is None:
            listener = socket.create_server((LOOPBACK, 0))
            endpoint = listener.getsockname()
            self._tasks.append(asyncio.create_task(RendezvousServer(self._job, is_quiet=True).serve(listener)))
        self._tasks.append(asyncio.create_task(self._rendezvous.stay_connected(*endpoint)))

    async def _next_round(self) -> Round | None:
        rendezvous, polled, has_logged = self._rendezvous, time.monotonic(), False
        polling: asyncio.Task[None] | None = None
        while not self._context.outcome:
            group = rendezvous.view.round
            is_member = group is not None and group.includes(rendezvous.node_state.member.node)
            if group and is_member:
                if group.id not in self._rounds_joined:
                    return group
            elif group and rendezvous.is_connected and not group.ending:
                # This node is a spare, and what it knew of the run is out of date.
                self._context.exporter.forget_run()
            if rendezvous.node_state.is_leaving:
                break
            await self._tend(None if is_member or not rendezvous.is_connected else group)
            if time.monotonic() - polled > _OUTCOME_POLL_SECONDS:
                if rendezvous.is_connected and not has_logged and not is_member:
                    self._say_why_waiting(group)
                    has_logged = True
                # The rendezvous exits when the job ends, so a node that starts late can learn of the end only from the
                # run.
                polling = polling if polling and not polling.done() else asyncio.create_task(self._poll_outcome())
                polled = time.monotonic()
            await self._context.await_change()
        return None

    async def _poll_outcome(self) -> None:
        with contextlib.suppress(Genk8sError):
            if outcome := await asyncio.to_thread(self._context.run.outcome, self._job):
                self._rendezvous.update(outcome=outcome)

    async def _keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            await self._context.flush(is_quiet=True)

    async def _tend(self, others: Round | None) -> None:
        """Look after the workers between two rounds. `others` is a round that goes on without this node."""
        self._health.follow_rendezvous()
        if self._crew is None:
            return
        await self._crew.tend()
        if others and self._health.eviction:
            self._crew.send_off(self._crew.workers)
        elif others and others.start and others.members[0].kind == self._rendezvous.node_state.member.kind:
            self._adopt_settings(others.start)
            await self._crew.stand_by(others)
        self._rendezvous.update(**self._crew.offer())

    def _adopt_settings(self, start: Start) -> None:
        if as_json(start.config) != as_json(dataclasses.asdict(self._spec.config)):
            log.warning("This node was given other settings than the oldest one, and trains with that one's.")
            # This node may become the oldest later, and the job's settings must not change then.
            self._spec.config = self._spec.family.restore(start.config)
            if self._crew:
                self._crew.kill()

    def _say_why_waiting(self, group: Round | None) -> None:
        kind = self._rendezvous.node_state.member.kind
        if eviction := self._health.eviction:
            # It stays, because a pod that took its place would most likely get the devices that it had freed.
            log.warning("This node is refused, and stays idle. %s", eviction.reason)
        elif group is None:
            log.info("Waiting until the job has %s with %s.", counted(self._options.min_nodes, "node"), kind)
        elif group.members[0].kind != kind:
            log.warning("This node has %s, so it cannot join the others, which have %s.", kind, group.members[0].kind)
        elif len(group.members) < self._most_nodes:
            log.info("Getting ready to join.")
        else:
            log.info("Waiting as a spare.")

    async def _join_round(self, group: Round) -> None:
        self._rounds_joined.add(group.id)
        self._rendezvous.update(round=group, is_busy=True)
        if self._crew:
            self._crew.enter(group)
        with contextlib.ExitStack() as stack:
            is_first = group.members[0] == self._rendezvous.node_state.member and not self._context.ending_of(group)
            if start := await (self._lead(group, stack) if is_first else self._await_start(group)):
                await self._work(group, start, is_first)
            else:
                cause = self._context.ending_of(group) or Cause.ERROR
                self._rendezvous.update(round=dataclasses.replace(group, ending=cause, is_broken=True))
        self._rendezvous.update(is_busy=False, **(self._crew.offer() if self._crew else {}))

    async def _lead(self, group: Round, stack: contextlib.ExitStack) -> Start | None:
        crew, attempt = self._crew, None
        # After these the job may have to give up, which only the run's record can tell.
        is_in_doubt = crew is None or crew.fruitless_faults > 0 or crew.last_cause == Cause.SUPERSEDED
        kept = crew.kept if crew and group.is_in_place else None
        if (is_in_doubt or kept is None) and (attempt := await self._claims.before(group, kept)) is None:
            return None
        if crew:
            await crew.make_ready(group)
        port = crew.port if crew else stack.enter_context(listen(group.members[0].address, True)).getsockname()[1]
        return Start(attempt, port, dataclasses.asdict(self._spec.config))

    async def _await_start(self, group: Round) -> Start | None:
        while not self._context.ending_of(group):
            if (current := self._rendezvous.view.round) and current.start:
                return current.start
            await self._context.await_change()
        return None

    async def _work(self, group: Round, start: Start, is_first: bool) -> None:
        self._adopt_settings(start)
        part: ScriptGroup | WorkerGroup
        if self._crew:
            if not is_first:
                await self._crew.make_ready(group)
            part = WorkerGroup(self._context, group, start, self._crew, self._health)
        else:
            assert self._folder
            part = ScriptGroup(self._context, group, start, self._folder)
        if start.attempt:
            part.note_claim(start.attempt)
        elif is_first and self._crew:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tasks.append(asyncio.create_task(self._claims.meanwhile(group, part, self._crew.kept)))
        ending = await part.run()
        self._health.note_ending(ending, self._crew.workers if self._crew else ())
        if isinstance(part, ScriptGroup):
            lines, reached = ["Finished."], part.version.advanced_in
        else:
            lines = [f"{str(ending.cause).capitalize()} at step {part.step}.", *part.evaluation_errors]
            reached = (ending.failure and ending.failure.step) or 0
        if ending.cause in COMPLETE:
            await self._context.end_job(Outcome(True, "\n".join(lines)))
        elif ending.is_fatal and ending.failure:
            self._has_diverged = ending.cause == Cause.DIVERGED
            await self._context.end_job(Outcome(False, ending.failure.message, ending.is_users_mistake))
        elif reason := self._why_not_again(ending, reached):
            await self._context.end_job(Outcome(False, reason))
        else:
            attempt = f"Attempt {part.number}" if part.number else "The attempt"
            log.info("%s ended: %s.", attempt, str(ending.cause).replace("_", " "))
            if ending.failure and self._options.gpus:
                # A node whose GPU has failed leaves, so that it does not use up the whole job's retries.
                await self._probe(may_compute=False)

    def _why_not_again(self, ending: Ending, reached: int) -> str | None:
        """`reached` is the step of the error, or for a script the attempt that last stored something new."""
        failure, before, self._last_error = ending.failure, self._last_error, None
        # A family's failure without a traceback is the store's or a GPU's, and may pass.
        is_in_code = ending.cause == Cause.ERROR and failure is not None and (failure.traceback or self._folder)
        if not (self._options.is_attended and failure and is_in_code):
            return None
        if failure.message.startswith("BdbQuit"):
            return "You left the debugger, which ends the run. The same command goes on from what was saved."
        self._last_error = failure.message, reached
        if self._last_error != before:
            return None
        where = "with no new output" if self._folder else f"at step {reached}" if failure.step else "before any step"
        return f"The same error came twice {where}, so it is not tried again: {failure.message}"


def _metrics_host(options: AgentOptions) -> str:
    """The address for /metrics: loopback on a laptop, and every interface on a node of a cluster."""
    if options.address is None:
        return "0.0.0.0" if options.rendezvous else LOOPBACK
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(options.address)
        if address.is_loopback or address.version == 6:
            return options.address
    return "0.0.0.0"
