"""One pod's or command's part in a sweep: it claims trials from the store until none is left for it."""

import logging
import time

from genk8s_trainers.launcher.agent import AgentOptions
from genk8s_trainers.runs.leases import LiveRunError
from genk8s_trainers.store.work_queue import Claims
from genk8s_trainers.sweeps.beginning import begin
from genk8s_trainers.sweeps.halving import Result, Standing, Verdict, places_in
from genk8s_trainers.sweeps.record import CLAIMS, Definition, Sweep, trial_name
from genk8s_trainers.sweeps.request import Request
from genk8s_trainers.sweeps.trial import Trials

log = logging.getLogger(__name__)

_WAIT_SECONDS = 1.0
_SHARED_LEASE = "sweep"
"""All who train a sweep hold their leases under one name, so that none shuts another out."""


def work_on(sweep: Sweep, request: Request, options: AgentOptions, job: str, index: int = 0) -> bool:
    """Returns whether the sweep is over. Raises `LeavingError` if asked to leave.

    A pod with an `index` above 0 returns as soon as the sweep can do without it, and so frees its GPUs.
    """
    definition = begin(sweep, request, options.procs)
    trials, claims = Trials(sweep, definition, request, options, job), Claims(sweep.store, CLAIMS)
    has_said_waiting = False
    with sweep.leases.held(_SHARED_LEASE):
        while (standing := _standing(sweep, definition, job)).pending:
            if (trial := next(filter(claims.take, standing.pending), None)) is not None:
                with claims.holding(trial):
                    # Its last holder may have finished since we looked.
                    if trial in (standing := _standing(sweep, definition, job)).pending:
                        _train(sweep, definition, trials, job, trial, standing.rung)
                has_said_waiting = False
            elif index >= max(1, _places_after(standing, definition)):
                return False
            else:
                if not has_said_waiting:
                    log.info("Waiting for the trials that others have claimed.")
                has_said_waiting = True
                time.sleep(_WAIT_SECONDS)
    return True


def _standing(sweep: Sweep, definition: Definition, job: str) -> Standing:
    results = sweep.results().items()
    return definition.standing({at: r for at, r in results if r.verdict != Verdict.FAILED or job in r.failed_in})


def _places_after(standing: Standing, definition: Definition) -> int:
    is_last = standing.rung == definition.rungs - 1
    return 0 if is_last else places_in(standing.rung + 1, len(definition.trials))


def _train(sweep: Sweep, definition: Definition, trials: Trials, job: str, trial: int, rung: int) -> None:
    values = " ".join(f"{key}={value}" for key, value in definition.trials[trial].overrides.items())
    where = f", rung {rung + 1} of {definition.rungs}" * (definition.rungs > 1)
    log.info("Trial %s%s: %s", trial_name(trial), where, values)
    try:
        result = trials.train(trial, rung)
    except LiveRunError as error:
        log.warning("%s", str(error).partition("\n")[0])
        time.sleep(10 * _WAIT_SECONDS)
        return
    if result.verdict == Verdict.FAILED:
        earlier = sweep.results().get((rung, trial), Result(Verdict.FAILED, None))
        result.failed_in = [*earlier.failed_in, job]
    sweep.record(rung, trial, result)
    if result.value is None:
        log.warning("Trial %s %s. %s", trial_name(trial), result.verdict, result.reason)
    else:
        log.info("Trial %s has %s %.6g at step %s.", trial_name(trial), definition.metric, result.value, result.step)
