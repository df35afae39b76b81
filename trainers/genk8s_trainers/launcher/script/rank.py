"""The launcher's side of one rank of a script: starting it, signalling it, and telling how it ended."""

import asyncio
import collections
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from genk8s_trainers.family.from_file import CODE_VARIABLE
from genk8s_trainers.launcher.lines import LINES_KEPT, masked_lines
from genk8s_trainers.launcher.script.process_tree import is_exiting
from genk8s_trainers.launcher.worker_process import OUTPUT_SECONDS, describe_exit
from genk8s_trainers.runs.attempts import Ending, Failure
from genk8s_trainers.runs.causes import Cause


@dataclasses.dataclass
class Report:
    """How the script's own code came to its end. A process that is killed makes none."""

    error: str | None = None
    traceback: str = ""
    was_saving: bool = False
    has_lost_peers: bool = False


class Rank:
    def __init__(self, rank: int, on_line: Callable[[int, str], None], on_change: Callable[[], None]) -> None:
        self.rank = rank
        self.parent_pid: int | None = None
        self.has_exited = False
        self.report: Report | None = None
        self.cut: list[str] = []
        """The output files that its children were writing when they were killed."""
        self.ending: Ending | None = None
        """Set only if it failed."""
        self.failed_at = 0.0
        self._on_line, self._on_change = on_line, on_change
        self._pid: int | None = None
        self._code: int | None = None
        self._was_terminated = self._was_terminated_at_rest = self._has_handled_sigterm = False
        self._lines: collections.deque[str] = collections.deque(maxlen=LINES_KEPT)

    async def start(self, command: Sequence[str], environment: Mapping[str, str], has_keyboard: bool) -> None:
        (control, far_control), (output, far_output) = socket.socketpair(), os.pipe()
        arguments = [str(far_control.fileno()), "keyboard" if has_keyboard else "none", *command]
        with far_control, open(far_output, "wb") as stream:  # noqa: PTH123
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-P", "-m", f"{__package__}.rank_main", *arguments),
                stdin=None if has_keyboard else subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                cwd=os.environ.get(CODE_VARIABLE),
                env=environment,
                pass_fds=[far_control.fileno()],
                start_new_session=True,
            )
        self.parent_pid, lines = process.pid, asyncio.StreamReader()
        messages, self._control = await asyncio.open_connection(sock=control, limit=2**24)
        pipe = open(output, "rb")  # noqa: PTH123, SIM115
        loop = asyncio.get_running_loop()
        self._output, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), pipe)
        self._supervising = asyncio.create_task(self._supervise(process, messages, lines))

    @property
    def has_started(self) -> bool:
        return self._pid is not None or self.has_exited

    @property
    def has_finished(self) -> bool:
        return self.has_exited and self._code == 0 and not self._was_terminated

    @property
    def is_sound(self) -> bool:
        """Whether a file that it does not have open is whole: it is running, or has ended as it meant to."""
        if self._code == 0 and not self._was_terminated:
            return True
        if self.report:
            return not (self.report.error or self.report.was_saving or self.report.has_lost_peers)
        return self._code is None and not self.has_exited and not (self._pid and is_exiting(self._pid))

    @property
    def has_ended_itself(self) -> bool:
        """Whether its own code ended it, without having lost its peers."""
        if self.report:
            return not self.report.has_lost_peers
        return self._has_handled_sigterm or (self._code is not None and self._code >= 0)

    @property
    def has_own_error(self) -> bool:
        """Whether it failed by itself, and not because it was told to stop or lost its peers."""
        is_told = self._was_terminated and not (self.report and self.report.error)
        return bool(self.ending and self.ending.cause) and not is_told

    @property
    def has_left_whole_files(self) -> bool:
        if self.has_finished:
            return True
        if self._code is None or (self._code < 0 and self._code != -signal.SIGTERM):
            return False
        if self.report and (self.report.error or not self._was_terminated_at_rest):
            return not self.report.was_saving
        return self._was_terminated_at_rest

    def terminate(self, is_at_rest: bool) -> None:
        """`is_at_rest` says that it is not in the middle of a save."""
        if self._code is None and self.report is None:
            self._was_terminated, self._was_terminated_at_rest = True, is_at_rest
        # After a report the interpreter is shutting down, and flushing its files.
        if self.report is None:
            self.signal(signal.SIGTERM)

    def signal(self, number: int) -> None:
        if self._pid and self._code is None and not self.has_exited:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, number)

    async def _supervise(
        self, process: asyncio.subprocess.Process, messages: asyncio.StreamReader, lines: asyncio.StreamReader
    ) -> None:
        readers = [asyncio.create_task(self._read_messages(messages)), asyncio.create_task(self._read_output(lines))]
        own_code = await process.wait()
        await asyncio.wait(readers, timeout=10 * OUTPUT_SECONDS)
        # If the parent itself was killed, the script's children are still there.
        self.signal(signal.SIGKILL)
        self._control.close()
        self._output.close()
        if self._code != 0 or self._was_terminated:
            self._fail(self._explain_exit(own_code if self._code is None else self._code))
        self.has_exited = True
        self._on_change()

    def _explain_exit(self, code: int) -> Ending:
        last = "\n".join(self._lines)
        if code == 0:
            return Ending(Cause.CRASH, Failure(f"Rank {self.rank} was ended by a SIGTERM.", self.rank, None, last))
        if code < 0:
            return Ending(Cause.CRASH, Failure(describe_exit(self.rank, code), self.rank, None, last))
        said = f" Its last line was: {self._lines[-1][:300]}" if self._lines else ""
        failure = Failure(f"The script exited with status {code}.{said}", self.rank, None, last)
        return Ending(None if self.report and self.report.has_lost_peers else Cause.ERROR, failure)

    def _fail(self, ending: Ending) -> None:
        self.ending, self.failed_at = self.ending or ending, self.failed_at or time.monotonic()

    async def _read_messages(self, messages: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, ValueError):
            async for line in messages:
                message = json.loads(line)
                if "pid" in message:
                    self._pid = message["pid"]
                elif "code" in message:
                    self._code, self.cut = message["code"], message["cut"]
                    self._has_handled_sigterm = message["has_handled_sigterm"]
                    self._was_terminated |= self._has_handled_sigterm
                else:
                    self.report = report = Report(**message["report"])
                    if report.error:
                        failure = Failure(report.error, self.rank, None, report.traceback)
                        self._fail(Ending(None if report.has_lost_peers else Cause.ERROR, failure))
                self._on_change()

    async def _read_output(self, lines: asyncio.StreamReader) -> None:
        async for text in masked_lines(lines):
            if text:
                self._lines.append(text)
            self._on_line(self.rank, text)
