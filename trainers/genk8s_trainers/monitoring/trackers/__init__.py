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
from typing import TYPE_CHECKING, Any

from genk8s_trainers.config import Config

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

    def __init__(self, config: Config, run: "Run", attempt_number: int) -> None:
        self._close_seconds = config.track.close_seconds
        self._processes = [_TrackerProcess(name) for name in TRACKERS if getattr(config.track, name)]
        self._send({"run": run.store.url, "attempt": attempt_number, "config": dataclasses.asdict(config)})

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
            line = json.dumps(message, default=float).encode() + b"\n"
            for process in self._processes:
                process.send(line)


class _TrackerProcess:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0
        self._accepts_more = True
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor = threading.Thread(target=self._supervise, name=f"tracker-{name}", daemon=True)
        self._supervisor.start()

    def send(self, line: bytes) -> None:
        if not self._accepts_more:
            return
        if self._queued_bytes - self._written_bytes > MAX_WAITING_BYTES:
            # Sending nothing more leaves no gap: the next attempt catches up from the run's history.
            log.warning("The %s tracker has fallen too far behind. Training goes on without it.", self._name)
            self.end_input()
            return
        self._queued_bytes += len(line)
        self._lines.put(line)

    def end_input(self) -> None:
        # An empty line, not the end of the pipe, which forked loader processes may hold open.
        self._accepts_more = False
        self._lines.put(b"\n")

    def wait_until(self, deadline: float) -> None:
        self._supervisor.join(max(0.0, deadline - time.monotonic()))
        if self._supervisor.is_alive():
            log.warning("The %s tracker did not finish within track.close_seconds and was stopped.", self._name)
            if self._process:
                self._process.kill()

    def _supervise(self) -> None:
        command = [sys.executable, "-P", "-m", __name__, TRACKERS[self._name]]
        try:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except OSError as error:
            log.warning("The %s tracker did not start: %s. Training goes on without it.", self._name, error)
        else:
            self._process = process
            threading.Thread(target=self._feed, args=(process,), daemon=True).start()
            relay = threading.Thread(target=self._relay_output, args=(process,), daemon=True)
            relay.start()
            status = process.wait()
            relay.join(1.0)
            if status:
                log.warning("The %s tracker ended with status %d. Training does not need it.", self._name, status)
        self.end_input()

    def _feed(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin as pipe:
            line = b""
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
