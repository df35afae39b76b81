"""One node of a job: it joins round after round, until the job has ended or the node is asked to leave."""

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
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.launcher.child import Probe
from genk8s_trainers.launcher.coordinator import Coordinator
from genk8s_trainers.launcher.display import Display
from genk8s_trainers.launcher.membership import Membership
from genk8s_trainers.launcher.protocol import LONGEST_SILENCE_SECONDS, Member, Presence, Round, Start
from genk8s_trainers.launcher.shift import Post, Shift
from genk8s_trainers.launcher.workers import run_probe
from genk8s_trainers.limits import allow_many_open_files, check_process_count
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.request import Request
from genk8s_trainers.runs.attempts import Attempt
from genk8s_trainers.runs.causes import COMPLETE, Cause
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS, begin_attempt, check_same_code
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.signals import stop_signals
from genk8s_trainers.store import StoreError
from genk8s_trainers.wording import counted

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_OUTCOME_POLL_SECONDS = 5.0
_CLAIM_PAUSE_SECONDS = 1.0
_SHORTEST_SILENCE_SECONDS = 3.0


@dataclasses.dataclass
class Placement:
    """How this node takes part in its job. The defaults are a laptop's."""

    procs: int | None = 1
    """None is one for each GPU."""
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


def launch(request: Request, placement: Placement) -> Outcome | None:
    """How the job ended, or None if this node was asked to leave before that."""

    async def run() -> Outcome | None:
        return await _Node(request, placement).run()

    allow_many_open_files()
    return asyncio.run(run())


class _Node:
    def __init__(self, request: Request, placement: Placement) -> None:
        self._request, self._placement = request, placement
        self._job = placement.job or uuid.uuid4().hex
        address = placement.address or ("" if placement.rendezvous else LOOPBACK)
        member = Member(f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}", address, 0, time.time())
        silence = min(max(request.config.recovery.hang_seconds, _SHORTEST_SILENCE_SECONDS), LONGEST_SILENCE_SECONDS)
        presence, changed = (
            Presence(self._job, member, placement.min_nodes, placement.max_nodes, silence),
            asyncio.Event(),
        )
        self._membership = Membership(presence, changed)
        exporter, display = Exporter(request, placement.name), Display(placement.always_name_ranks)
        self._post = Post(
            request, request.family.pin_code(), request.open_run(), self._membership, changed, exporter, display
        )
        self._rounds_joined: set[str] = set()
        self._store_down_since: float | None = None
        self._has_diverged = False
        self._chores: list[asyncio.Task[None]] = []

    async def run(self) -> Outcome | None:
        for number in stop_signals(signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._leave, number)
        if self._placement.job and (outcome := await asyncio.to_thread(self._post.run.outcome, self._job)):
            return outcome
        if not await self._get_ready():
            return None
        with self._post.run.leases.held(self._job):
            self._post.exporter.serve(_metrics_host(self._placement))
            self._connect()
            while group := await self._next_round():
                await self._take_part(group)
            # Let the coordinator hear that this node is done, so that it is not taken for lost.
            await asyncio.sleep(0)
        if self._has_diverged:
            await asyncio.to_thread(self._post.exporter.await_scrape)
        return self._outcome

    @property
    def _outcome(self) -> Outcome | None:
        return self._membership.presence.outcome or self._membership.view.outcome

    def _leave(self, number: int) -> None:
        grace = self._placement.grace_seconds
        if not self._membership.presence.is_leaving:
            log.info("Saving and leaving.%s", " Press Ctrl-C again to leave at once." * (number == signal.SIGINT))
            self._post.deadline = None if grace is None else time.monotonic() + grace
            self._membership.tell(is_leaving=True)
        elif number == signal.SIGINT:
            self._post.deadline = time.monotonic()
        self._post.changed.set()

    async def _get_ready(self) -> bool:
        """Find every mistake that can be found before anything is written. False if asked to leave meanwhile."""
        request, placement, run, code = self._request, self._placement, self._post.run, self._post.code
        request.config.check_world_size(placement.max_nodes * (placement.procs or 1))
        check_process_count(placement.procs or 1)
        await asyncio.to_thread(request.check, run, self._job)
        own = [record for record in await asyncio.to_thread(run.attempts) if record.claim.job == self._job]
        check_same_code(own, code.digests)
        if (gpus := await self._probe(resumed=None if own else request.out)) is None:
            return False
        procs = placement.procs or max(1, gpus)
        if 0 < gpus < procs:
            raise UserError(f"{procs} processes need as many GPUs, and there are {gpus}. Lower --procs.")
        request.config.check_world_size(placement.max_nodes * procs)
        kind = f"genk8s {__version__} and code {code.digest} on {'GPUs' if gpus else 'CPUs'}"
        self._membership.tell(member=dataclasses.replace(self._membership.presence.member, procs=procs, kind=kind))
        return True

    async def _probe(self, resumed: str | None = None) -> int | None:
        family, config = self._request.family.reference, self._request.config
        probe = Probe(family, self._post.code, dataclasses.asdict(config), self._placement.gpus, resumed)
        return await run_probe(probe, config.recovery.long_hang_seconds, lambda: self._membership.presence.is_leaving)

    def _connect(self) -> None:
        endpoint = self._placement.rendezvous
        if endpoint is None:
            listener = socket.create_server((LOOPBACK, 0))
            endpoint = listener.getsockname()
            self._chores.append(asyncio.create_task(Coordinator(self._job, is_quiet=True).serve(listener)))
        self._chores.append(asyncio.create_task(self._membership.stay_connected(*endpoint)))

    async def _next_round(self) -> Round | None:
        membership, polled, has_said_so = self._membership, time.monotonic(), False
        while not self._outcome:
            group = membership.view.round
            is_member = group is not None and group.includes(membership.presence.member.node)
            if group and is_member:
                if group.id not in self._rounds_joined:
                    return group
            elif group and membership.is_connected and not group.ending:
                self._post.exporter.forget_run()
            if membership.presence.is_leaving:
                break
            if time.monotonic() - polled > _OUTCOME_POLL_SECONDS:
                if membership.is_connected and not has_said_so and not is_member:
                    self._say_why_waiting(group)
                    has_said_so = True
                # The rendezvous exits when the job ends, so a late node may find only the run to tell it.
                with contextlib.suppress(Genk8sError):
                    membership.tell(outcome=await asyncio.to_thread(self._post.run.outcome, self._job))
                polled = time.monotonic()
            await self._post.await_change()
        return None

    def _say_why_waiting(self, group: Round | None) -> None:
        kind = self._membership.presence.member.kind
        if group is None:
            log.info("Waiting until the job has %s with %s.", counted(self._placement.min_nodes, "node"), kind)
        elif group.members[0].kind != kind:
            log.warning("This node has %s, so it cannot join the others, which have %s.", kind, group.members[0].kind)
        else:
            log.info("Waiting as a spare.")

    async def _take_part(self, group: Round) -> None:
        self._rounds_joined.add(group.id)
        self._membership.tell(round=group, is_busy=True)
        with contextlib.ExitStack() as stack:
            listener = None
            if group.members[0] == self._membership.presence.member and not self._post.ending_of(group):
                listener = stack.enter_context(_listen(group.members[0].address))
                start = await self._claim(group, listener.getsockname()[1])
            else:
                start = await self._await_start(group)
            if start is None:
                cause = self._post.ending_of(group) or Cause.ERROR
                self._membership.tell(round=dataclasses.replace(group, ending=cause))
            else:
                await self._work(group, start, listener)
        self._membership.tell(is_busy=False)

    async def _claim(self, group: Round, port: int) -> Start | None:
        request, size = self._request, sum(member.procs for member in group.members)
        details = (
            request.family.name,
            request.config,
            self._job,
            size,
            group.members[0].since,
            self._post.code.digests,
        )
        try:
            attempt: Attempt = await asyncio.to_thread(begin_attempt, self._post.run, *details)
        except Genk8sError as error:
            self._store_down_since = self._store_down_since or time.monotonic()
            is_mistake = isinstance(error, UserError)
            # A store that once accepted this job may do so again.
            may_pass = isinstance(error, StoreError) and (self._membership.view.has_begun or not is_mistake)
            if may_pass and time.monotonic() - self._store_down_since < STORE_PATIENCE_SECONDS:
                log.warning("%s", error)
                await asyncio.sleep(_CLAIM_PAUSE_SECONDS)
            else:
                await self._end_job(Outcome(False, str(error), is_mistake))
            return None
        self._store_down_since = None
        start = Start(attempt.number, port, dataclasses.asdict(request.config))
        self._membership.tell(round=dataclasses.replace(group, start=start))
        return start

    async def _await_start(self, group: Round) -> Start | None:
        while not self._post.ending_of(group):
            if (current := self._membership.view.round) and current.start:
                return current.start
            await self._post.await_change()
        return None

    async def _work(self, group: Round, start: Start, listener: socket.socket | None) -> None:
        size = counted(sum(member.procs for member in group.members), "process", "processes")
        log.info(
            "Attempt %d of %s: %s on %s.", start.attempt, self._post.run.url, size, counted(len(group.members), "node")
        )
        if start.config != dataclasses.asdict(self._request.config):
            log.warning("This node was given other settings than the oldest one, and trains with that one's.")
            # It may be the oldest itself one day, and the job's settings must not change then.
            self._request.config = self._request.family.restore(start.config)
        shift = Shift(self._post, group, start)
        ending = await shift.run(listener)
        if ending.cause in COMPLETE:
            lines = [f"{ending.cause.capitalize()} at step {shift.step}.", *shift.evaluation_errors]
            await self._end_job(Outcome(True, "\n".join(lines)))
        elif ending.is_fatal and ending.failure:
            self._has_diverged = ending.cause == Cause.DIVERGED
            await self._end_job(Outcome(False, ending.failure.message, ending.is_users_mistake))
        else:
            log.info("Attempt %d ended: %s.", start.attempt, str(ending.cause).replace("_", " "))
            if ending.failure and self._placement.gpus:
                # A node whose GPU has failed leaves, so that it does not use up the whole job's retries.
                await self._probe()

    async def _end_job(self, outcome: Outcome) -> None:
        def record() -> None:
            if self._placement.job or self._post.run.exists():
                self._post.run.record_outcome(self._job, outcome)

        try:
            await asyncio.to_thread(record)
        except (StoreError, UserError) as error:
            if outcome.message != str(error):
                log.warning("The end of the job was not recorded: %s", error)
        self._membership.tell(outcome=outcome)


def _listen(address: str) -> socket.socket:
    """Where rank 0's store will be. The launcher binds it, so that no other program can take the port first."""
    try:
        family, *_, endpoint = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        return socket.create_server(endpoint, family=family, backlog=4096)
    except OSError as error:
        raise UserError(f"{address} is not an address of this node ({error.strerror}). Correct --address.") from None


def _metrics_host(placement: Placement) -> str:
    """A laptop's metrics are for itself, and a cluster node's for its network."""
    if placement.address is None:
        return "0.0.0.0" if placement.rendezvous else LOOPBACK
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(placement.address)
        if address.is_loopback or address.version == 6:
            return placement.address
    return "0.0.0.0"
