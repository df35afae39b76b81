"""What `breakpoint()` does in a process whose output goes to a launcher."""

import math
import os
import sys
import time
from typing import Any

PROMPT = "(Pdb) "
_paused_until = -math.inf


def seconds_since_pause() -> float:
    """The time since the debugger last waited for a command, which is 0 while it does."""
    return max(0.0, time.monotonic() - _paused_until)


def handle_breakpoints(keyboard: int | None) -> None:
    """Let `breakpoint()` take commands from this file descriptor. Without one, it says why it does not stop."""
    if keyboard:
        sys.stdin = open(keyboard, closefd=False)  # noqa: SIM115
    owner, skipped = os.getpid(), set()

    def hook(*_: Any, **__: Any) -> None:
        frame = sys._getframe(1)
        if keyboard is not None and os.getpid() == owner:
            _new_debugger().set_trace(frame)
        elif (place := f"{frame.f_code.co_filename}:{frame.f_lineno}") not in skipped:
            skipped.add(place)
            advice = "To stop there, use `genk8s run --procs 1`."
            if keyboard is not None:
                advice = "To stop there, load the data in the main process, as with data.workers=0."
            print(f"Skipped the breakpoint() at {place}, as this process has no keyboard. {advice}", flush=True)

    # PYTHONBREAKPOINT chooses another debugger, or none.
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook


def _new_debugger() -> Any:
    import pdb

    class Debugger(pdb.Pdb):
        def interaction(self, *arguments: Any) -> None:
            global _paused_until
            _paused_until = math.inf
            try:
                super().interaction(*arguments)
            finally:
                _paused_until = time.monotonic()

    # Ctrl-C keeps its meaning, which is to save and leave.
    return Debugger(nosigint=True)
