"""What a node shows: its workers' lines, and on a terminal a progress bar."""

import re
import sys
import time
from typing import TYPE_CHECKING

from genk8s_trainers.monitoring.status import WorkerStatus
from genk8s_trainers.utils.debugger import PROMPT
from genk8s_trainers.utils.formatting import duration
from genk8s_trainers.utils.logging import say

if TYPE_CHECKING:
    from rich.progress import Progress

STEP_LINE = re.compile(r"[\d:]{8} step \d+/\d+ ")
_AFTER_PROMPT_SECONDS = 2.0
"""A status that arrives this soon after a prompt may be from before it."""


class Display:
    def __init__(self, always_name_ranks: bool, has_steps: bool = True) -> None:
        self._always_name_ranks = always_name_ranks
        self._has_bar = has_steps and sys.stdout.isatty()
        self._bar: Progress | None = None
        self._step: int | None = None
        self._is_debugging, self._prompted = False, 0.0

    def line(self, rank: int, world_size: int, text: str) -> None:
        if text.endswith(PROMPT.rstrip()):
            self.close()
            self._is_debugging, self._prompted = True, time.monotonic()
            print(f"{text} ", end="", flush=True)
        elif not (self._has_bar and STEP_LINE.match(text)):
            say(f"[rank {rank}] {text}" if self._always_name_ranks or world_size > 1 else text)

    def progress(self, status: WorkerStatus) -> None:
        # The bar would draw over the debugger's prompt, so it stays away until another step is done.
        if time.monotonic() < self._prompted + _AFTER_PROMPT_SECONDS:
            self._step = status.step
        self._is_debugging &= status.step == self._step
        self._step = status.step
        if not self._has_bar or self._is_debugging:
            return
        bar = self._bar = self._bar or _start_bar()
        note = ""
        if window := status.window:
            left = duration(window["step_seconds"] * max(0, status.last_step - status.step))
            note = f"loss {window['scalars']['loss']:.4g}  {window['step_seconds']:.3g} s/step  {left} left"
        bar.update(bar.task_ids[0], completed=status.step, total=status.last_step, description=note, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _start_bar() -> "Progress":
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress("step", MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"), auto_refresh=False)
    bar.add_task("")
    bar.start()
    return bar
