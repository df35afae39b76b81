"""The worker's side of the launcher: what runs in a process that the fork server has made."""

import contextlib
import dataclasses
import faulthandler
import ipaddress
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from genk8s_trainers.errors import Genk8sError, UserError, describe_error
from genk8s_trainers.family import find_family
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Ending
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.debugger import handle_breakpoints, seconds_since_pause
from genk8s_trainers.utils.extras import needing_extra
from genk8s_trainers.utils.logging import log_to_stdout

if TYPE_CHECKING:
    from genk8s_trainers.distributed.world import World
    from genk8s_trainers.engine.worker import Worker

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
STOP, LEAVE, ABANDON = b"stop\n", b"leave\n", b"abandon\n"
"""The launcher's orders.

STOP asks all ranks to save together and exit. LEAVE asks the same, and tells the worker that its own node is about to
go. ABANDON says that the group is broken, so the worker must not wait for its peers.
"""
DUMP_STACK = signal.SIGUSR1


@dataclasses.dataclass(frozen=True)
class Assignment:
    family: str
    code: PinnedCode
    config: dict[str, Any]
    out: str
    attempt: int
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    first_address: str
    first_port: int


@dataclasses.dataclass(frozen=True)
class Probe:
    """What a node checks in a child of the fork server, because it needs torch or the family's code."""

    family: str
    code: PinnedCode
    config: dict[str, Any]
    wanted_gpus: int
    resumed: str | None = None
    """The run, if the data and the model are to be checked against its checkpoint."""

    def __call__(self, answer: Connection, keyboard: Connection | None) -> None:
        """Send the number of GPUs, or what is wrong."""
        log_to_stdout()
        handle_breakpoints(keyboard.fileno() if keyboard else None)
        multiprocessing.set_start_method("fork", force=True)
        found: dict[str, Any]
        try:
            found = {"gpus": self._check()}
        except Genk8sError as error:
            kind = "store" if isinstance(error, StoreError) else "mistake" if isinstance(error, UserError) else "other"
            found = {"error": str(error), "kind": kind}
        except Exception as error:
            log.exception("The family's code failed before training began.")
            found = {"error": describe_error(error), "kind": "other"}
        answer.send_bytes(json.dumps(found).encode())

    def _check(self) -> int:
        with needing_extra("train"):
            from genk8s_trainers.distributed.torch_setup import configure_torch
            from genk8s_trainers.distributed.world import count_gpus, pick_device, require_gpus

            if is_script(self.family):
                if self.wanted_gpus:
                    require_gpus(self.wanted_gpus)
                return count_gpus("auto")
            from genk8s_trainers.engine.preflight import preflight
        self.code.install()
        family = find_family(self.family)
        family.load_task()
        config = family.restore(self.config)
        if self.wanted_gpus:
            require_gpus(self.wanted_gpus)
        if not (gpus := count_gpus(config.train.device)):
            pick_device(config.train.device)
        if self.resumed:
            configure_torch(config.train)
            preflight(family, config, Run(self.resumed, config.checkpoint.retry_seconds), self.code.digests)
        return gpus


def work(
    task: Assignment,
    control: socket.socket,
    output: socket.socket,
    listener: socket.socket | None,
    keyboard: Connection | None,
) -> NoReturn:
    from genk8s_trainers.distributed.torch_setup import configure_torch
    from genk8s_trainers.engine.worker import Worker

    _send_output_to(output)
    handle_breakpoints(keyboard.fileno() if keyboard else None)
    # With the fork server's start method, Python would report a library's lock, such as tqdm's, as leaked when this
    # process ends.
    multiprocessing.set_start_method("fork", force=True)
    places = {"RANK": task.rank, "WORLD_SIZE": task.world_size, "LOCAL_RANK": task.local_rank}
    os.environ.update({name: str(value) for name, value in places.items()})
    task.code.install()
    family = find_family(task.family)
    config = family.restore(task.config)
    configure_torch(config.train, task.local_size)
    run, link = Run(task.out, config.checkpoint.retry_seconds), _Link(control)
    worker = Worker(family, config, run, link.report, link.last_heartbeat)
    link.attend(worker)
    worker.work(task.rank, lambda: (_join(task, config.train.device, listener), Attempt(run.store, task.attempt)))


def _send_output_to(output: socket.socket) -> None:
    # New stream objects are needed, because the inherited ones still assume the kind of file that they were opened on.
    sys.stdout, sys.stderr = (
        open(os.dup2(output.fileno(), number), "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    log_to_stdout()
    faulthandler.enable(all_threads=False)
    faulthandler.register(DUMP_STACK, all_threads=True)


def gloo_variables(first_address: str) -> dict[str, str]:
    """Keep the ranks of a job on one machine off the network."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(first_address).is_loopback:
            return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return {}


def _join(task: Assignment, device: str, listener: socket.socket | None) -> "World":
    import torch.distributed as dist

    from genk8s_trainers.distributed.world import DEFAULT_TIMEOUT, World, pick_device

    store = None
    if task.world_size > 1:
        for name, value in gloo_variables(task.first_address).items():
            os.environ.setdefault(name, value)
        store = dist.TCPStore(
            *(task.first_address, task.first_port, task.world_size),
            is_master=listener is not None,
            timeout=DEFAULT_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
    return World.join(task.rank, task.world_size, pick_device(device, task.local_rank), store)


class _Link:
    """A worker's connection to its launcher. It sends heartbeats and its ending, and receives orders."""

    def __init__(self, control: socket.socket) -> None:
        self._control, self._lock = control, threading.RLock()

    def attend(self, worker: "Worker") -> None:
        self._worker = worker
        # The launcher excuses silence during start-up. Unless it hears at once that this is over, it would blame a rank
        # that waits for a frozen one.
        worker.clock.on_started = self._heartbeat
        for target in (self._follow_orders, self._send_heartbeats):
            threading.Thread(target=target, name=target.__name__.strip("_"), daemon=True).start()

    def report(self, ending: Ending) -> None:
        self._send({"ending": dataclasses.asdict(ending)})

    def last_heartbeat(self) -> int:
        """Send the final status. The exit code is always 0, because the launcher goes by the reported ending."""
        self._heartbeat()
        return 0

    def _follow_orders(self) -> None:
        with contextlib.suppress(OSError):
            for order in self._control.makefile("rb"):
                self._worker.is_on_leaving_node |= order == LEAVE
                (self._worker.abandon if order == ABANDON else self._worker.stop).set()
        # The connection has closed, so the launcher is dead. Without it nobody would notice a hang or stop this worker.
        os._exit(1)

    def _send_heartbeats(self) -> None:
        while True:
            self._heartbeat()
            time.sleep(HEARTBEAT_SECONDS)

    def _heartbeat(self) -> None:
        clock, status = self._worker.clock, self._worker.status()
        # Time spent at a breakpoint is no hang.
        idle = min(clock.idle_seconds, seconds_since_pause())
        # The phase is read under the lock, so that an older one never arrives after a newer one.
        with self._lock:
            self._send({"phase": clock.phase, "idle": idle, "status": status and vars(status)})

    def _send(self, message: dict[str, Any]) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._control.sendall(json.dumps(message).encode() + b"\n")
