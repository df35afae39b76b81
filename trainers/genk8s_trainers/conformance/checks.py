"""The checks, and running their trials in processes whose crash is one more finding."""

import dataclasses
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator
from enum import StrEnum
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from genk8s_trainers.config import Config
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family import Family, find_family
from genk8s_trainers.utils.logging import mask_output
from genk8s_trainers.utils.tracebacks import located

STEPS = 8
RANKS = 2


class Check(StrEnum):
    TRAINS = "it trains"
    GRADIENTS = "every parameter gets a gradient"
    RESUME = "a resume is identical"
    SAMPLES = "it samples, previews and measures"
    RANKS = "ranks stay equal"
    SIZE = "the size does not matter"
    SHARDING = "it can be sharded"


@dataclasses.dataclass
class CheckResult:
    check: Check
    result: str
    """`ok`, `failed`, `not run` after an error, or `refused` for sharding, which a family need not allow."""
    message: str | None = None


def check_family(family: Family, config: Config) -> Iterator[CheckResult]:
    """One finding for each `Check`, in order."""
    left = list(Check)
    with tempfile.TemporaryDirectory() as folder:
        common = (family.reference, dataclasses.asdict(_shortened(family, config)), Path(folder))
        for size in (1, RANKS):
            for check, message in _verdicts(common, size):
                yield CheckResult(left.pop(0), "failed" if message else "ok", message)
                if check is None or (message and check == Check.TRAINS):
                    yield from (CheckResult(other, "not run") for other in left)
                    return
        yield _check_sharding(common)


def _check_sharding(common: tuple[Any, ...]) -> CheckResult:
    """A process can be part of only one node, so each size needs its own."""
    for size in (1, RANKS):
        for check, message in _verdicts(common, size, is_sharded=True):
            if message:
                return CheckResult(Check.SHARDING, "refused" if check and size == 1 else "failed", message)
    return CheckResult(Check.SHARDING, "ok")


def _shortened(family: Family, config: Config) -> Config:
    """Settings for a few steps of three micro-batches on one core."""
    micro_batch = max(1, min(config.train.micro_batch, config.train.global_batch // 3))
    train = {"steps": STEPS, "stop_at": "null", "micro_batch": micro_batch, "global_batch": 3 * micro_batch}
    train |= {"device": "cpu", "exact": "false", "compile": "false", "shard": "false", "reduce_dtype": "fp32"}
    quiet = ["preview.every_steps=0", "preview.count=2", "eval.every_steps=0", "eval.count=0", "eval.held_out_count=4"]
    plain = ["schedule.name=constant", "data.workers=0"]
    untracked = dataclasses.asdict(config) | {"track": dataclasses.asdict(Config().track)}
    return family.restore(untracked, [*(f"train.{key}={value}" for key, value in train.items()), *quiet, *plain])


def _verdicts(
    common: tuple[Any, ...], size: int, is_sharded: bool = False
) -> Iterator[tuple[Check | None, str | None]]:
    """Rank 0's verdicts, or the first error of any rank without a check."""
    context = multiprocessing.get_context("forkserver")
    # The trials' processes then share one import of torch. None of the family's code runs in the server.
    context.set_forkserver_preload(["genk8s_trainers.conformance.trials", "torch._dynamo", "torch.distributed.fsdp"])
    processes = {}
    try:
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_try, args=(*common, rank, size, is_sharded, theirs))
            process.start()
            processes[ours] = process
            theirs.close()
        waiting = list(processes)
        while waiting:
            ready = cast(Connection, wait(waiting)[0])
            try:
                yield ready.recv()
            except EOFError:
                waiting.remove(ready)
                processes[ready].join()
                if code := processes[ready].exitcode:
                    yield None, f"The process died of {signal.Signals(-code).name if code < 0 else f'exit {code}'}."
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def _try(
    reference: str, settings: Any, folder: Path, rank: int, size: int, is_sharded: bool, answer: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_start_method("fork", force=True)
    # What the family prints must not end up in the report.
    os.dup2(2, 1)
    mask_output()
    from genk8s_trainers.conformance.trials import Trials
    from genk8s_trainers.distributed.world import GroupBrokenError

    try:
        family = find_family(reference)
        trials = Trials(family, family.restore(settings), folder)
        stage = (
            trials.sharded(rank, size) if is_sharded else trials.together(rank, size) if size > 1 else trials.alone()
        )
        for verdict in stage:
            if rank == 0:
                answer.send(verdict)
    except GroupBrokenError:
        # The rank that failed gives the reason.
        pass
    except Exception as error:
        answer.send((None, str(error) if isinstance(error, Genk8sError) else located(error)))
    # An ordinary exit would wait for the threads of a trial that broke off.
    os._exit(0)
