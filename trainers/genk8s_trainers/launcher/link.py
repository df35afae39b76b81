"""A worker's connection to its launcher. It follows orders, and sends heartbeats and reports."""

import contextlib
import dataclasses
import functools
import ipaddress
import json
import logging
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn

from genk8s_trainers.launcher.orders import Assignment, Order
from genk8s_trainers.monitoring.status import Standing
from genk8s_trainers.runs.attempts import Ending
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.utils.debugger import seconds_since_pause
from genk8s_trainers.utils.process import exit_at_once
from genk8s_trainers.utils.threads import in_thread

if TYPE_CHECKING:
    from genk8s_trainers.engine.trainer import Job

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5


def gloo_variables(address: str) -> dict[str, str]:
    """Keep the ranks of a job on one machine off the network."""
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(address).is_loopback:
            return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return {}


class Link:
    def __init__(self, control: socket.socket, listener: socket.socket | None) -> None:
        self._control, self._listener, self._lock = control, listener, threading.RLock()
        self._for_main_thread: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._server: object = None
        self._rescue: Future[None] | None = None
        self._is_resting = self._is_assigned = False

    def serve(self, job: "Job", local_rank: int) -> NoReturn:
        from genk8s_trainers.engine.worker import Worker

        self._worker = Worker(job, local_rank, self._report)
        # The launcher excuses silence during start-up. Unless it hears at once that this is over, it would blame a rank
        # that waits for a frozen one.
        self._worker.clock.on_shown_startup = self._heartbeat
        for target in (self._follow_orders, self._send_heartbeats):
            threading.Thread(target=target, name=target.__name__.strip("_"), daemon=True).start()
        while True:
            self._for_main_thread.get()()

    def _follow_orders(self) -> None:
        try:
            with contextlib.suppress(OSError):
                for line in self._control.makefile("rb"):
                    details = json.loads(line)
                    self._follow(Order(details.pop("order")), details)
        except Exception:
            log.exception("An order could not be followed.")
        # The launcher is dead or cannot be heard. Without it nobody would notice a hang or stop this worker.
        os._exit(1)

    def _follow(self, order: Order, details: dict[str, Any]) -> None:
        worker = self._worker
        match order:
            case Order.WARM_UP:
                self._for_main_thread.put(functools.partial(self._warm_up, **details))
            case Order.TRAIN:
                self._expect(Assignment(**details))
            case Order.CLAIMED:
                worker.orders.attempt.set_result(details["attempt"])
            case Order.STOP:
                worker.orders.ask_to_stop(**details)
            case Order.BREAK:
                worker.orders.broken.set()
            case Order.GIVE_UP:
                worker.orders.has_hung.set()
                worker.orders.broken.set()
            case Order.SAVE:
                self._rescue = in_thread(worker.prepare_rescue())
            case Order.HURRY:
                worker.must_hurry.set()
            case Order.EXIT:
                in_thread(self._exit)

    def _warm_up(self, rank: int, world_size: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        self._worker.warm_up(rank, world_size)

    def _expect(self, assignment: Assignment) -> None:
        from genk8s_trainers.engine.orders import Orders

        orders = Orders(assignment.is_in_place, assignment.after and Cause(assignment.after), assignment.fault)
        if assignment.attempt:
            orders.attempt.set_result(assignment.attempt)
        self._worker.expect(orders)
        self._is_resting, self._is_assigned, self._rescue = False, True, None
        self._for_main_thread.put(functools.partial(self._take_part, assignment))

    def _take_part(self, assignment: Assignment) -> None:
        os.environ.update(RANK=str(assignment.rank), WORLD_SIZE=str(assignment.world_size))
        self._worker.take_part(assignment.rank, assignment.world_size, lambda: self._open_store(assignment))

    def _open_store(self, assignment: Assignment) -> Any:
        """Rank 0 serves one store for as long as it lives. Each round has its own keys and connections."""
        import torch.distributed as dist

        from genk8s_trainers.distributed.world import DEFAULT_TIMEOUT

        address = (assignment.first_address, assignment.first_port)
        if assignment.rank == 0 and self._listener:
            listener, self._listener = self._listener.detach(), None
            self._server = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener)
        return dist.PrefixStore(assignment.round, dist.TCPStore(*address, timeout=DEFAULT_TIMEOUT))

    def _exit(self) -> NoReturn:
        self._worker.clock.touch()
        self._is_resting = False
        try:
            if self._rescue:
                self._rescue.result()
            self._worker.finish()
            self._heartbeat()
        except Exception:
            log.exception("The attempt could not be wound up.")
        # The launcher goes by the reported ending, not by the exit code.
        exit_at_once(0)

    def _report(self, ending: Ending | None, standing: Standing) -> None:
        self._is_resting = ending is not None or not self._is_assigned
        self._heartbeat()
        self._send({"ending": ending and dataclasses.asdict(ending), "standing": vars(standing)})

    def _send_heartbeats(self) -> None:
        while True:
            self._heartbeat()
            time.sleep(HEARTBEAT_SECONDS)

    def _heartbeat(self) -> None:
        # All is read under the lock, so that an older message never arrives after a newer one.
        with self._lock:
            clock, status = self._worker.clock, self._worker.status()
            # Time spent at a breakpoint is no hang.
            idle = 0.0 if self._is_resting else min(clock.idle_seconds, seconds_since_pause())
            self._send({"phase": clock.shown_phase, "idle": idle, "status": status and vars(status)})

    def _send(self, message: dict[str, Any]) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._control.sendall(json.dumps(message).encode() + b"\n")
