"""The agent of one node. It joins round after round, until the job has ended or the node is asked to leave.

A round is one group of nodes, chosen by the rendezvous. Its first member claims an attempt in the run, and then every
member starts its workers.
"""

import asyncio
import contextlib
import dataclasses
import ipaddress
import logging
import signal
import socket
import time
import uuid

from genk8s_trainers import __version__
from genk8s_trainers.config.values import as_json
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.launcher.display import Display
from genk8s_trainers.launcher.group import AgentContext
from genk8s_trainers.launcher.rendezvous.client import RendezvousClient
from genk8s_trainers.launcher.rendezvous.protocol import LONGEST_SILENCE_SECONDS, Member, NodeState, Round, Start
from genk8s_trainers.launcher.rendezvous.server import RendezvousServer
from genk8s_trainers.launcher.script.folder import OutputFolder, output_folder
from genk8s_trainers.launcher.script.group import ScriptGroup
from genk8s_trainers.launcher.worker_group import WorkerGroup
from genk8s_trainers.launcher.worker_main import Probe
from genk8s_trainers.launcher.worker_process import run_probe
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.runs.attempts import Attempt, Ending
from genk8s_trainers.runs.causes import COMPLETE, Cause
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS, begin_attempt, check_same_code
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.process import (
    allow_many_open_files,
    check_process_count,
    set_environment_defaults,
    stop_signals,
)

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_OUTCOME_POLL_SECONDS = 5.0
_CLAIM_PAUSE_SECONDS = 1.0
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


def launch(spec: RunSpec, options: AgentOptions) -> Outcome | None:
    """How the job ended, or None if this node was asked to leave before that."""
    allow_many_open_files()
    set_environment_defaults()
    return asyncio.run(_Agent(spec, options).run())


class _Agent:
    def __init__(self, spec: RunSpec, options: AgentOptions) -> None:
        self._spec, self._options = spec, options
        self._job = options.job or uuid.uuid4().hex
        address = options.address or ("" if options.rendezvous else LOOPBACK)
        member = Member(f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}", address, 0, time.time())
        silence = min(max(spec.config.recovery.hang_seconds, _SHORTEST_SILENCE_SECONDS), LONGEST_SILENCE_SECONDS)
        node_state = NodeState(self._job, member, options.min_nodes, options.max_nodes, silence)
        changed = asyncio.Event()
        self._rendezvous = RendezvousClient(node_state, changed)
        exporter, display = Exporter(spec, options.name), Display(options.always_name_ranks, not spec.is_script)
        self._context = AgentContext(
            spec, spec.family.pin_code(), spec.open_run(), self._rendezvous, changed, exporter, display
        )
        self._context.grace_seconds, self._context.is_attended = options.grace_seconds, options.is_attended
        self._folder: OutputFolder | None = None
        self._last_error: tuple[str, int] | None = None
        self._rounds_joined: set[str] = set()
        self._store_down_since: float | None = None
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
            while group := await self._next_round():
                await self._join_round(group)
            # Let the last message go out, so that the rendezvous does not take this node for lost.
            await asyncio.sleep(0)
        if self._has_diverged:
            await asyncio.to_thread(self._context.exporter.await_scrape)
        return self._outcome

    @property
    def _outcome(self) -> Outcome | None:
        return self._rendezvous.node_state.outcome or self._rendezvous.view.outcome

    def _leave(self, number: int) -> None:
        grace = self._options.grace_seconds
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
        spec.config.check_world_size(options.max_nodes * (options.procs or 1))
        check_process_count(options.procs or 1)
        await asyncio.to_thread(spec.check, run, self._job)
        own = [record for record in await asyncio.to_thread(run.attempts) if record.claim.job == self._job]
        check_same_code(own, code.digests)
        if (gpus := await self._probe(resumed=None if own else spec.out)) is None:
            return False
        procs = options.procs or max(1, gpus)
        if 0 < gpus < procs:
            raise UserError(f"{procs} processes need as many GPUs, and there are {gpus}. Lower --procs.")
        spec.config.check_world_size(options.max_nodes * procs)
        kind = f"genk8s {__version__} and code {code.digest} on {'GPUs' if gpus else 'CPUs'}"
        self._rendezvous.update(member=dataclasses.replace(self._rendezvous.node_state.member, procs=procs, kind=kind))
        return True

    async def _probe(self, resumed: str | None = None) -> int | None:
        family, config = self._spec.family.reference, self._spec.config
        options = self._options
        if self._spec.is_script and options.procs and not options.gpus:
            return 0
        probe = Probe(family, self._context.code, dataclasses.asdict(config), options.gpus, resumed)
        patience, has_keyboard = config.recovery.long_hang_seconds, options.is_attended and options.procs in (None, 1)
        return await run_probe(probe, patience, lambda: self._rendezvous.node_state.is_leaving, has_keyboard)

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
        while not self._outcome:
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
            if time.monotonic() - polled > _OUTCOME_POLL_SECONDS:
                if rendezvous.is_connected and not has_logged and not is_member:
                    self._say_why_waiting(group)
                    has_logged = True
                # The rendezvous exits when the job ends, so a node that starts late can learn of the end only from the
                # run.
                with contextlib.suppress(Genk8sError):
                    rendezvous.update(outcome=await asyncio.to_thread(self._context.run.outcome, self._job))
                polled = time.monotonic()
            await self._context.await_change()
        return None

    def _say_why_waiting(self, group: Round | None) -> None:
        kind = self._rendezvous.node_state.member.kind
        if group is None:
            log.info("Waiting until the job has %s with %s.", counted(self._options.min_nodes, "node"), kind)
        elif group.members[0].kind != kind:
            log.warning("This node has %s, so it cannot join the others, which have %s.", kind, group.members[0].kind)
        else:
            log.info("Waiting as a spare.")

    async def _join_round(self, group: Round) -> None:
        self._rounds_joined.add(group.id)
        self._rendezvous.update(round=group, is_busy=True)
        with contextlib.ExitStack() as stack:
            listener = None
            if group.members[0] == self._rendezvous.node_state.member and not self._context.ending_of(group):
                listener = stack.enter_context(_listen(group.members[0].address, self._spec.is_script))
                start = await self._claim(group, listener.getsockname()[1])
            else:
                start = await self._await_start(group)
            if start is None:
                cause = self._context.ending_of(group) or Cause.ERROR
                self._rendezvous.update(round=dataclasses.replace(group, ending=cause))
            else:
                await self._work(group, start, listener)
        self._rendezvous.update(is_busy=False)

    async def _claim(self, group: Round, port: int) -> Start | None:
        spec, code = self._spec, self._context.code
        details = (spec.family.name, spec.config, self._job, group.world_size, group.members[0].since, code.digests)
        try:
            attempt: Attempt = await asyncio.to_thread(begin_attempt, self._context.run, *details)
        except Genk8sError as error:
            self._store_down_since = self._store_down_since or time.monotonic()
            is_mistake = isinstance(error, UserError)
            # A refusal by a store that has accepted this job before is probably passing, as when credentials are being
            # rotated.
            may_pass = isinstance(error, StoreError) and (self._rendezvous.view.has_begun or not is_mistake)
            if may_pass and time.monotonic() - self._store_down_since < STORE_PATIENCE_SECONDS:
                log.warning("%s", error)
                await asyncio.sleep(_CLAIM_PAUSE_SECONDS)
            else:
                await self._end_job(Outcome(False, str(error), is_mistake))
            return None
        self._store_down_since = None
        start = Start(attempt.number, port, dataclasses.asdict(spec.config))
        self._rendezvous.update(round=dataclasses.replace(group, start=start))
        return start

    async def _await_start(self, group: Round) -> Start | None:
        while not self._context.ending_of(group):
            if (current := self._rendezvous.view.round) and current.start:
                return current.start
            await self._context.await_change()
        return None

    async def _work(self, group: Round, start: Start, listener: socket.socket | None) -> None:
        size, nodes = counted(group.world_size, "process", "processes"), counted(len(group.members), "node")
        log.info("Attempt %d of %s: %s on %s.", start.attempt, self._context.run.url, size, nodes)
        if as_json(start.config) != as_json(dataclasses.asdict(self._spec.config)):
            log.warning("This node was given other settings than the oldest one, and trains with that one's.")
            # This node may become the oldest later, and the job's settings must not change then.
            self._spec.config = self._spec.family.restore(start.config)
        if self._folder:
            script = ScriptGroup(self._context, group, start, self._folder)
            ending = await script.run()
            lines, reached = ["Finished."], script.version.advanced_in
        else:
            workers = WorkerGroup(self._context, group, start)
            ending = await workers.run(listener)
            lines = [f"{str(ending.cause).capitalize()} at step {workers.step}.", *workers.evaluation_errors]
            reached = (ending.failure and ending.failure.step) or 0
        if ending.cause in COMPLETE:
            await self._end_job(Outcome(True, "\n".join(lines)))
        elif ending.is_fatal and ending.failure:
            self._has_diverged = ending.cause == Cause.DIVERGED
            await self._end_job(Outcome(False, ending.failure.message, ending.is_users_mistake))
        elif reason := self._why_not_again(ending, reached):
            await self._end_job(Outcome(False, reason))
        else:
            log.info("Attempt %d ended: %s.", start.attempt, str(ending.cause).replace("_", " "))
            if ending.failure and self._options.gpus:
                # A node whose GPU has failed leaves, so that it does not use up the whole job's retries.
                await self._probe()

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

    async def _end_job(self, outcome: Outcome) -> None:
        def record() -> None:
            if self._options.job or self._context.run.exists():
                self._context.run.record_outcome(self._job, outcome)

        try:
            await asyncio.to_thread(record)
        except (StoreError, UserError) as error:
            if outcome.message != str(error):
                log.warning("The end of the job was not recorded: %s", error)
        self._rendezvous.update(outcome=outcome)


def _listen(address: str, only_reserves: bool) -> socket.socket:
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


def _metrics_host(options: AgentOptions) -> str:
    """The address for /metrics: loopback on a laptop, and every interface on a node of a cluster."""
    if options.address is None:
        return "0.0.0.0" if options.rendezvous else LOOPBACK
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(options.address)
        if address.is_loopback or address.version == 6:
            return options.address
    return "0.0.0.0"
