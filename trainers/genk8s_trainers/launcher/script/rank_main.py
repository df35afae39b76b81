"""The two processes of one rank: the script itself, and its parent, which sees to it that no child outlives it.

Both tell the launcher what happened in lines of JSON. The arguments are that socket, whether there is a keyboard, and
the script's own command line. This module imports little, so that the script starts in a nearly empty interpreter.
"""

import ast
import atexit
import builtins
import contextlib
import ctypes
import importlib.machinery
import json
import linecache
import os
import re
import signal
import sys
import threading
import time
import traceback
import types
from pathlib import Path
from typing import Any, NoReturn

from genk8s_trainers.launcher.script.file_kinds import is_log
from genk8s_trainers.launcher.script.process_tree import descendants, open_for_writing
from genk8s_trainers.utils.debugger import handle_breakpoints

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STRAGGLER_SECONDS = 5.0
"""How long children that still write to the output folder may go on after the script has ended."""


def main() -> None:
    control, has_keyboard, folder = int(sys.argv[1]), sys.argv[2] == "keyboard", Path(os.environ["GENK8S_OUTPUT"])
    os.set_inheritable(control, False)
    # Processes that detach themselves then stay below this one.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, signalled = os.pipe()
    if script := os.fork():
        _look_after(script, control, signals, folder)
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python notes here each signal that the script handles, so a SIGTERM is known whoever sent it.
    os.set_blocking(signalled, False)
    signal.set_wakeup_fd(signalled, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    handle_breakpoints(0 if has_keyboard else None)
    _send(control, pid=os.getpid())
    _run(sys.argv[3:], control, folder)


def _look_after(script: int, control: int, signals: int, folder: Path) -> NoReturn:
    def end_with_launcher() -> None:
        with contextlib.suppress(OSError):
            os.read(control, 1)
        _kill_all(script)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=end_with_launcher, daemon=True).start()
    while (ended := os.wait())[0] != script:
        pass
    os.set_blocking(signals, False)
    handled = b""
    with contextlib.suppress(BlockingIOError):
        handled = os.read(signals, 2**16)
    code = os.waitstatus_to_exitcode(ended[1])
    deadline = time.monotonic() + (_STRAGGLER_SECONDS if code == 0 else 0)
    while (cut := open_for_writing(descendants([os.getpid()]), folder)) and time.monotonic() < deadline:
        time.sleep(0.05)
    _send(control, code=code, cut=list(cut), has_handled_sigterm=signal.SIGTERM in handled)
    with contextlib.suppress(ChildProcessError):
        while True:
            _kill_all(script)
            os.wait()
    os._exit(0)


def _kill_all(script: int) -> None:
    for pid in (-script, *descendants([os.getpid()])):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _run(command: list[str], control: int, folder: Path) -> None:
    """Do what `python FILE ARGS` does. `runpy` would take `__main__` away again before the script's threads end."""
    path, own_pid = command[0], os.getpid()
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.argv[:] = command
    sys.path.insert(0, str(Path(path).resolve().parent))
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        if os.getpid() == own_pid:
            # The stack takes a while to examine, and until then no file may be taken for whole.
            _send(control, report={"was_saving": True})
            _send(control, report=_report(error, folder))
        if isinstance(error, SystemExit):
            raise
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    # Its threads may work on, and Python calls this only when they have ended.
    if os.getpid() == own_pid:
        atexit.register(_send, control, report={})


def _report(error: BaseException, folder: Path) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    is_writing = not all(map(is_log, open_for_writing([os.getpid()], folder))) or any(map(_is_saving, frames))
    report: dict[str, Any] = {"was_saving": is_writing, "has_lost_peers": _has_lost_peers(error)}
    if not isinstance(error, SystemExit):
        report["error"] = f"{type(error).__name__}: {error}"[:2000]
        report["traceback"] = "".join(traceback.format_exception(error))[-50_000:]
    return report


def _is_saving(frame: traceback.FrameSummary) -> bool:
    """Whether an exception in this frame may have left a file unfinished, even though it has been closed since."""
    if re.search("save|dump|write|copy", frame.name):
        return True
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.filename)))):
            is_around = isinstance(node, ast.With) and node.lineno <= (frame.lineno or 0) <= (node.end_lineno or 0)
            if is_around and re.search(r"open\(|File\(", ast.unparse(node).partition("\n")[0]):
                return True
    return False


def _has_lost_peers(error: BaseException) -> bool:
    if "torch.distributed" not in sys.modules or os.environ.get("WORLD_SIZE") == "1":
        return False
    from genk8s_trainers.distributed.world import is_peer_failure

    return any(is_peer_failure(each) for each in (error, error.__cause__, error.__context__) if each)


def _send(control: int, **message: Any) -> None:
    with contextlib.suppress(OSError), open(control, "wb", closefd=False) as stream:
        stream.write(json.dumps(message).encode() + b"\n")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    main()
