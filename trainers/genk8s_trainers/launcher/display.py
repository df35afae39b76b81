"""What a node shows: its workers' lines, and on a terminal a progress bar."""

import re
import sys
from typing import TYPE_CHECKING

from genk8s_trainers.monitoring.status import WorkerStatus
from genk8s_trainers.utils.formatting import duration
from genk8s_trainers.utils.logging import say

if TYPE_CHECKING:
    from rich.progress import Progress

STEP_LINE = re.compile(r"[\d:]{8} step \d+/\d+ ")


class Display:
    def __init__(self, always_name_ranks: bool) -> None:
        self._always_name_ranks = always_name_ranks
        self._is_terminal = sys.stdout.isatty()
        self._bar: Progress | None = None

    def line(self, rank: int, world_size: int, text: str) -> None:
        if not (self._is_terminal and STEP_LINE.match(text)):
            say(f"[rank {rank}] {text}" if self._always_name_ranks or world_size > 1 else text)

    def progress(self, status: WorkerStatus) -> None:
        if not self._is_terminal:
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
