"""Beginning an attempt, and the rules that say when a job may not begin another."""

import dataclasses
import logging
import time
import uuid

from genk8s_trainers import __version__
from genk8s_trainers.config import Config
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord, Claim
from genk8s_trainers.runs.causes import FAULTS, LOSSES, Cause
from genk8s_trainers.runs.run import Run
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

STORE_PATIENCE_SECONDS = 1800.0
"""How long a job that cannot reach its store holds on to its nodes."""
MAX_LOSSES = 20
"""A lost node is rarely the job's fault, but one that runs out of memory at the same place looks the same."""


class GaveUpError(Genk8sError):
    """The job must not try again."""


def begin_attempt(run: Run, family: str, config: Config, job: str, world_size: int, held_since: float) -> Attempt:
    """Claim the next attempt's number, after which no earlier attempt can commit a checkpoint."""
    run.create(family)
    run.check_resumable(family, config)
    return _claim(run, config, job, world_size, held_since)


def _claim(run: Run, config: Config, job: str, world_size: int, held_since: float) -> Attempt:
    while True:
        number = max(run.attempt_numbers(), default=0) + 1
        earlier = run.attempts()
        _check_may_go_on(run, earlier, job, config.recovery.max_failures)
        now = time.time()
        if earlier:
            last = earlier[-1]
            held_since = max(held_since, last.claim.held_since + sum(last.progress.seconds.values()))
        settings = dataclasses.asdict(config)
        claim = Claim(job, world_size, now, min(held_since, now), settings, __version__, uuid.uuid4().hex)
        attempt = Attempt(run.store, number)
        if attempt.claim(claim):
            break
    if earlier:
        run.checkpoints.fence(number)
        try:
            run.store.abort_uploads("checkpoints/", keep=f"-{number:06d}/")
            if config.checkpoint.snapshot_every:
                run.store.abort_uploads("snapshots/", keep=f"-{number:06d}/")
        except StoreError as error:
            log.warning("Half-finished uploads of earlier attempts may be left: %s", error)
    return attempt


def begin_seeded_run(run: Run, family: str, config: Config) -> Attempt:
    """Begin a run whose first checkpoint comes from elsewhere. Its settings stand in for a preset from then on."""
    if run.lacks_its_seed():
        run.store.delete(["run.json"])
    if run.exists() or not run.create(family, dataclasses.asdict(config), is_seeded=True):
        raise UserError(f"There is already a run at {run.url}. Choose another --out, or remove it.")
    return _claim(run, config, uuid.uuid4().hex, 0, time.time())


def _check_may_go_on(run: Run, earlier: list[AttemptRecord], job: str, max_failures: int) -> None:
    own = [record for record in earlier if record.claim.job == job]
    if not own:
        return
    if earlier[-1].claim.job != job and (earlier[-1].cause is None or own[-1].cause == Cause.SUPERSEDED):
        raise GaveUpError(f"Another job has taken over {run.url}, so this one stops. Give each job its own --out.")
    last_progress = next((manifest.attempt for manifest in run.checkpoints.good()), 0)
    fruitless = [record for record in own if record.number > last_progress]
    faults = [record for record in fruitless if record.cause in FAULTS]
    if len(faults) >= max_failures:
        first = next((record.failure.message for record in faults if record.failure), "none was recorded")
        raise GaveUpError(
            f"The run failed {len(faults)} times without reaching a new checkpoint (recovery.max_failures). "
            f"First error: {first}"
        )
    if sum(record.cause in (*LOSSES, None) for record in fruitless) >= MAX_LOSSES:
        raise GaveUpError(
            f"The run lost a node {MAX_LOSSES} times without reaching a new checkpoint. "
            "Check the pods' memory limit and the network between them."
        )
