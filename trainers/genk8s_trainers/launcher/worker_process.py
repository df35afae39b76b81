"""The launcher's side of a worker: starting it, hearing from it, and telling whether it hangs."""

import asyncio
import collections
import contextlib
import dataclasses
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from genk8s_trainers.config.schema import RecoveryConfig
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.hardware.records import NodeCheck
from genk8s_trainers.launcher import worker_main
from genk8s_trainers.launcher.display import STEP_LINE
from genk8s_trainers.launcher.lines import LINES_KEPT, masked_lines
from genk8s_trainers.launcher.link import HEARTBEAT_SECONDS
from genk8s_trainers.launcher.orders import Assignment, Commission, Order
from genk8s_trainers.monitoring.phase_clock import Phase
from genk8s_trainers.monitoring.status import Standing, WorkerStatus
from genk8s_trainers.runs.attempts import Ending, Failure
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

WAITING_PHASES = (Phase.COMMUNICATION, Phase.WAITING, Phase.JOINING)
_EXIT_SECONDS = 10.0
_FORK_SERVER = multiprocessing.get_context("forkserver")
OUTPUT_SECONDS = 0.3
"""How long to wait for output that should already be on its way."""


@contextlib.contextmanager
def _keyboard(is_wanted: bool) -> Iterator[Connection | None]:
    """This process's standard input, in a form that the fork server can pass on."""
    if is_wanted and sys.__stdin__:
        with Connection(os.dup(0)) as connection:
            yield connection
    else:
        yield None


async def run_probe(
    probe: worker_main.Probe, patience_seconds: float, is_leaving: Callable[[], bool], has_keyboard: bool = False
) -> tuple[int, NodeCheck] | None:
    """Start the fork server and the probe. Returns the GPUs and the check, or None if the node must leave first."""
    _FORK_SERVER.set_forkserver_preload([] if is_script(probe.family) else ["genk8s_trainers.launcher.preload"])
    answers, answer = _FORK_SERVER.Pipe(duplex=False)
    stack, deadline = contextlib.ExitStack(), time.monotonic() + patience_seconds
    process = _FORK_SERVER.Process(target=probe, args=(answer, stack.enter_context(_keyboard(has_keyboard))))
    try:
        with answers:
            with answer, stack:
                await asyncio.to_thread(process.start)
            while not await asyncio.to_thread(answers.poll, OUTPUT_SECONDS):
                if is_leaving():
                    return None
                if time.monotonic() > deadline:
                    raise Genk8sError("Loading the data and the model took over recovery.long_hang_seconds. Raise it.")
            found = json.loads(answers.recv_bytes())
    except (EOFError, OSError):
        raise Genk8sError(f"The code of the family {probe.family} could not be loaded; see above.") from None
    finally:
        if process.is_alive():
            process.kill()
    if "error" in found:
        raise {"mistake": UserError, "store": StoreError}.get(found["kind"], Genk8sError)(found["error"])
    return int(found["gpus"]), NodeCheck(**found["check"])


class WorkerProcess:
    def __init__(self, on_line: Callable[[int, str], None], on_change: Callable[[], None]) -> None:
        self.rank = 0
        self.ending: Ending | None = None
        self.standing: Standing | None = None
        """What it last reported. None while it trains or warms up, and once it has exited."""
        self.status: WorkerStatus | None = None
        self.phase = Phase.STARTUP
        self.has_served = False
        """Whether it has been given a place in an attempt."""
        self.is_orderly = self.has_exited = False
        self._on_line, self._on_change = on_line, on_change
        self._heard = self._progressed = time.monotonic()
        self._lines: collections.deque[str] = collections.deque(maxlen=LINES_KEPT)
        self._orders: set[str] = set()
        self._is_dismissed = False

    async def start(self, commission: Commission, listener: socket.socket | None, has_keyboard: bool) -> None:
        (control, far_control), (output, far_output) = socket.socketpair(), socket.socketpair()
        with far_control, far_output, _keyboard(has_keyboard) as keyboard:
            arguments = (commission, far_control, far_output, listener, keyboard)
            self._process = _FORK_SERVER.Process(target=worker_main.work, args=arguments)
            await asyncio.to_thread(self._process.start)
        heartbeats, self._control = await asyncio.open_connection(sock=control, limit=2**24)
        lines, self._output = await asyncio.open_connection(sock=output)
        self._supervising = asyncio.create_task(self._supervise(heartbeats, lines))

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._progressed

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._heard

    @property
    def is_frozen(self) -> bool:
        return self.silent_seconds > 4 * HEARTBEAT_SECONDS

    @property
    def has_reported(self) -> bool:
        return self.has_exited or self.standing is not None

    @property
    def can_go_on(self) -> bool:
        return not (self.has_exited or self._is_dismissed) and (self.standing is None or self.standing.can_go_on)

    def warm_up(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.order(Order.WARM_UP, rank=rank, world_size=world_size)

    def assign(self, assignment: Assignment) -> None:
        self.rank, self.has_served, self.is_orderly = assignment.rank, True, False
        if self.can_go_on:
            self.ending = self.standing = self.status = None
            self._orders.clear()
            self.order(Order.TRAIN, **dataclasses.asdict(assignment))

    def order(self, order: Order, **details: object) -> None:
        """The same order is sent only once in an attempt."""
        self._is_dismissed |= order == Order.EXIT
        if (line := json.dumps({"order": order, **details})) not in self._orders and not self.has_exited:
            self._orders.add(line)
            self._control.write(line.encode() + b"\n")

    def kill(self) -> None:
        self.ending, self._is_dismissed = self.ending or Ending(None), True
        self._signal(signal.SIGKILL)

    async def wait(self) -> None:
        # A process that is stuck in a GPU's driver may never end.
        await asyncio.wait([self._supervising], timeout=_EXIT_SECONDS)

    def hangs(self, recovery: RecoveryConfig) -> bool:
        # Silence does not count during start-up, because loading a library may block the heartbeat's thread.
        if self.phase != Phase.STARTUP and self.is_frozen and self.silent_seconds > recovery.hang_seconds:
            return True
        # A rank that only waits for the others gets longer, so that the one they wait for is named first.
        limits = dict.fromkeys((Phase.DATA, Phase.COMPUTE), recovery.hang_seconds)
        longer = 2 * recovery.hang_seconds + 4 * HEARTBEAT_SECONDS
        limits |= dict.fromkeys((Phase.COMMUNICATION, Phase.JOINING), longer)
        return self.idle_seconds > limits.get(self.phase, recovery.long_hang_seconds) + HEARTBEAT_SECONDS

    async def declare_hung(self) -> None:
        is_frozen = self.is_frozen
        how = "and its process does not answer" if is_frozen else f"in the {self.phase} phase"
        message = f"Rank {self.rank} made no progress for {self.idle_seconds:.0f} s, {how}."
        self._lines.clear()
        self._signal(worker_main.DUMP_STACK)
        await asyncio.sleep(OUTPUT_SECONDS)
        if self.ending:
            log.warning("%s", message)
        self.ending = self.ending or Ending(Cause.HANG, self._failure(message))
        self.kill() if is_frozen or self.has_reported else self.order(Order.GIVE_UP)

    def _signal(self, number: int) -> None:
        if self._process.pid and self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def _supervise(self, heartbeats: asyncio.StreamReader, lines: asyncio.StreamReader) -> None:
        readers = [
            asyncio.create_task(self._read_heartbeats(heartbeats)),
            asyncio.create_task(self._read_output(lines)),
        ]
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._process.sentinel, exited.set)
        await exited.wait()
        loop.remove_reader(self._process.sentinel)
        # A process that it has started may hold the sockets open.
        await asyncio.wait(readers, timeout=OUTPUT_SECONDS)
        self._control.close()
        self._output.close()
        if self.ending is None:
            self.ending = Ending(Cause.CRASH, self._failure(describe_exit(self.rank, self._process.exitcode)))
        self.has_exited, self.standing = True, None
        self._on_change()

    async def _read_heartbeats(self, heartbeats: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, ValueError):
            async for line in heartbeats:
                message, self._heard = json.loads(line), time.monotonic()
                if "standing" in message:
                    self._take_report(message["ending"], Standing(**message["standing"]))
                else:
                    self.status = message["status"] and WorkerStatus(**message["status"])
                    self.phase, self._progressed = Phase(message["phase"]), self._heard - message["idle"]

    def _take_report(self, ending: dict[str, Any] | None, standing: Standing) -> None:
        if ending:
            cause, failure = ending["cause"], ending["failure"]
            records: dict[str, Any] = {"cause": cause and Cause(cause), "failure": failure and Failure(**failure)}
            self.ending = self.ending or Ending(**ending | records)
        # The end of a warm-up is no news if the worker has been given a place in an attempt meanwhile.
        if ending or not self.has_served:
            self.standing, self.is_orderly = standing, standing.is_orderly
        self._on_change()

    async def _read_output(self, lines: asyncio.StreamReader) -> None:
        async for text in masked_lines(lines):
            # Only the last lines go into a failure's record. Earlier output is in the log, and would bury the stack.
            if text.startswith("Fatal Python error") or STEP_LINE.match(text):
                self._lines.clear()
            self._lines.append(text)
            self._on_line(self.rank, text)

    def _failure(self, message: str) -> Failure:
        return Failure(message, self.rank, self.status.step if self.status else None, "\n".join(self._lines))


def describe_exit(rank: int, code: int | None) -> str:
    if code is None or code >= 0:
        return f"Rank {rank} exited with status {code} before it was done."
    hint = " It may have run out of memory." if -code == signal.SIGKILL else ""
    return f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
