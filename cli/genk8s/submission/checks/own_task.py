"""Try a user's `Task` on the client, so that a data set or optimisers that cannot be used never hold a GPU."""

import contextlib
import importlib.util
import multiprocessing
import os
import resource
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any

from genk8s_trainers.config import Config
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family
from genk8s_trainers.runs.scores import OF_EVERY_RUN

_SECONDS = 20
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"}


def try_own_task(family: Family, config: Config, metric: str | None = None) -> None:
    """Raise `UserError` only for a mistake that is sure to recur in the pods, such as a `metric` that it never reports.

    The client may lack the data, the weights or the memory. So any other error, or a trial that takes long, leaves the
    checks to the pods.
    """
    metric = None if metric in OF_EVERY_RUN else metric
    if not (family.origin or (metric and importlib.util.find_spec("torch"))):
        return
    # Finding the family has imported torch and the user's file, and a fork need not do that again.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, receiver:
        trial = context.Process(target=_try, args=(family, config, metric, scratch, sender))
        trial.start()
        sender.close()
        try:
            with contextlib.suppress(EOFError):
                if receiver.poll(_SECONDS):
                    raise UserError(receiver.recv_bytes().decode())
        finally:
            trial.kill()
            trial.join()


def _try(family: Family, config: Config, metric: str | None, scratch: str, verdict: Connection) -> None:
    import torch

    from genk8s_trainers.engine.datasets import UnusableDataError
    from genk8s_trainers.engine.preflight import check_new_task
    from genk8s_trainers.engine.score_names import UnknownScoreError, find_score
    from genk8s_trainers.engine.task_optimizers import UnusableOptimizerError

    try:
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        _confine(scratch)
        check_new_task(family.load_task(), config)
        if metric:
            config.train.device = "cpu"
            find_score(family.load_task(), config, metric)
    except (UnusableDataError, UnusableOptimizerError, UnknownScoreError) as error:
        verdict.send_bytes(str(error).encode())
    finally:
        os._exit(0)


def _confine(scratch: str) -> None:
    """End the trial before it changes a file. It may be killed at any time, and half a cache could pass for a whole."""
    tempfile.tempdir, sys.dont_write_bytecode = scratch, True
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and isinstance(path := arguments[0], str | bytes | os.PathLike):
            is_idle = event == "os.mkdir" and os.path.isdir(path)  # noqa: PTH112
            if not (is_idle or os.fsdecode(path).startswith((scratch, os.devnull))):
                os._exit(0)
        elif event in _PROGRAMS:
            raise PermissionError("A trial starts no program.")

    sys.addaudithook(watch)
