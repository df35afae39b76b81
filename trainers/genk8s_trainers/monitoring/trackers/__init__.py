"""Experiment trackers, as the training loop sees them.

Each tracker runs in a process of its own. Its imports, signal handlers and exit hooks stay out of the worker, and it
can be killed when it hangs, which a thread cannot.
"""

import base64
import contextlib
import dataclasses
import json
import logging
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from genk8s_trainers.config import Config
from genk8s_trainers.utils.threads import in_thread

if TYPE_CHECKING:
    from genk8s_trainers.runs import Run

log = logging.getLogger(__name__)

TRACKERS = {
    "wandb": f"{__name__}.weights_and_biases:WandbTracker",
    "tensorboard": f"{__name__}.tensorboard:TensorBoardTracker",
}
MAX_WAITING_BYTES = 256 * 2**20


class Trackers:
    """Every tracker that the config turns on. Only `close` waits, for a bounded time, and nothing raises."""

    def __init__(self, config: Config, run: "Run") -> None:
        self._close_seconds = config.track.close_seconds
        self._opening = {"run": run.store.url, "config": dataclasses.asdict(config)}
        self._processes = [_TrackerProcess(name) for name in TRACKERS if getattr(config.track, name)]

    def open(self, attempt_number: int, after_seconds: float = 0.0) -> None:
        """Start them, unless that has been done. What was sent before is not lost."""
        for process in self._processes:
            process.start(_line(self._opening | {"attempt": attempt_number}), after_seconds)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._send({"step": step, "scalars": dict(values)})

    def previews(self, step: int, files: Iterable[tuple[str, bytes]]) -> None:
        if self._processes:
            self._send({"step": step, "files": {name: base64.b64encode(content).decode() for name, content in files}})

    def close(self) -> None:
        deadline = time.monotonic() + self._close_seconds
        processes, self._processes = self._processes, []
        for process in processes:
            process.end_input()
        for process in processes:
            process.wait_until(deadline)

    def _send(self, message: dict[str, Any]) -> None:
        if self._processes:
            line = _line(message)
            for process in self._processes:
                process.send(line)


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message, default=float).encode() + b"\n"


class _TrackerProcess:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0
        self._has_all = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: Future[None] | None = None

    def start(self, opening: bytes, after_seconds: float) -> None:
        self._supervisor = self._supervisor or in_thread(lambda: self._supervise(opening, after_seconds))

    def send(self, line: bytes) -> None:
        if self._has_all.is_set():
            return
        if self._queued_bytes - self._written_bytes > MAX_WAITING_BYTES:
            # Sending nothing more leaves no gap: the next tracker's process catches up from the run's history.
            log.warning("The %s tracker has fallen too far behind. Training goes on without it.", self._name)
            self.end_input()
            return
        self._queued_bytes += len(line)
        self._lines.put(line)

    def end_input(self) -> None:
        # An empty line, not the end of the pipe, which forked loader processes may hold open.
        self._has_all.set()
        self._lines.put(b"\n")

    def wait_until(self, deadline: float) -> None:
        if self._supervisor and wait([self._supervisor], max(0.0, deadline - time.monotonic())).not_done:
            log.warning("The %s tracker did not finish within track.close_seconds and was stopped.", self._name)
            if self._process:
                self._process.kill()

    def _supervise(self, opening: bytes, after_seconds: float) -> None:
        self._has_all.wait(after_seconds)
        command = [sys.executable, "-P", "-m", __name__, TRACKERS[self._name]]
        try:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except OSError as error:
            log.warning("The %s tracker did not start: %s. Training goes on without it.", self._name, error)
        else:
            self._process = process
            threading.Thread(target=self._feed, args=(process, opening), daemon=True).start()
            relay = threading.Thread(target=self._relay_output, args=(process,), daemon=True)
            relay.start()
            status = process.wait()
            relay.join(1.0)
            if status:
                log.warning("The %s tracker ended with status %d. Training does not need it.", self._name, status)
        self.end_input()

    def _feed(self, process: "subprocess.Popen[bytes]", opening: bytes) -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin as pipe:
            pipe.write(line := opening)
            pipe.flush()
            while line != b"\n":
                line = self._lines.get()
                pipe.write(line)
                pipe.flush()
                self._written_bytes += len(line)

    def _relay_output(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout
        with process.stdout as pipe:
            for line in pipe:
                log.warning("%s: %s", self._name, line.decode(errors="replace").rstrip())
