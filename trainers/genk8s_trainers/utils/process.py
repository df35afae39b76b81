"""What the system gives this process: its cores, its open files and its signals."""

import atexit
import contextlib
import ctypes
import gc
import os
import resource
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from genk8s_trainers.errors import UserError

_ENOUGH_OPEN_FILES = 2**16
_PROCESSES_ALWAYS_ALLOWED = 32
_PR_SET_PDEATHSIG = 1
_SPINS = "1000"


def usable_cores() -> int:
    """Count the cores within the cgroup's quota.

    A container sees all of its host's cores, but is throttled above that.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def usable_threads(processes_here: int = 1) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return max(1, int(asked))
    # A pod may use all of its node's cores, but when the node is busy, threads beyond its reservation slow it down.
    cores, reserved = usable_cores(), os.environ.get("GENK8S_CORES", "")
    return max(1, min(cores, int(reserved) if reserved.isdecimal() else cores) // processes_here)


def end_forks_with_this_process() -> None:
    """Have Linux kill each process that the main thread forks from now on, when this one ends for any reason.

    A stuck data loader would otherwise live on, and keep the GPU's memory.
    """
    if sys.platform != "linux":
        return
    prctl, main_thread = ctypes.CDLL(None).prctl, threading.get_ident()

    def in_child() -> None:
        # The signal comes when the forking thread ends, which for another thread may be much too early.
        if threading.get_ident() == main_thread:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    os.register_at_fork(after_in_child=in_child)


def stop_signals(*from_terminal: signal.Signals) -> list[signal.Signals]:
    """SIGTERM, and those of `from_terminal` that this process does not ignore, as it would under `nohup` or `&`."""
    return [signal.SIGTERM, *(number for number in from_terminal if signal.getsignal(number) != signal.SIG_IGN)]


def set_environment_defaults() -> None:
    """Set the variables that Python and OpenMP read only when they start, for every process started from here."""
    # A data set that numbers its labels by a set of strings would otherwise number them anew on each node and resume.
    os.environ["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED") or "0"
    # Idle threads would otherwise spin, and on a busy machine take the core from the thread that they wait for.
    # GNU's OpenMP can spin briefly before it sleeps, which bridges the gap between two operators.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)


def expect_more_threads_than_cores() -> None:
    """In processes started from here, idle threads do not spin even briefly."""
    if os.environ.get("GOMP_SPINCOUNT") == _SPINS:
        os.environ["GOMP_SPINCOUNT"] = "0"


def apply_environment_defaults() -> None:
    """The same for this process, which must not have loaded torch. It starts again if its hashes are not fixed."""
    has_fixed_hashes = bool(os.environ.get("PYTHONHASHSEED"))
    set_environment_defaults()
    if not has_fixed_hashes:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def exit_without_collecting() -> None:
    """Skip Python's last search for garbage, which takes half a second once torch is loaded."""
    atexit.register(gc.freeze)


def exit_at_once(code: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit would wait for threads that are stuck in a collective or an upload.
    os._exit(code)


def check_process_count(count: int) -> None:
    if count > (most := max(_PROCESSES_ALWAYS_ALLOWED, os.cpu_count() or 1)):
        raise UserError(f"{count} processes are too many for this machine. Lower --procs to {most} or fewer.")


def allow_many_open_files() -> None:
    """Raise the limit on open files. Each rank has sockets to every other, which exceeds 1,024 at about 300 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
