"""What a pod does when it fails before it has joined its job.

One bad pod must not end a healthy job, and a job whose pods all fail must not restart them for ever.
"""

import contextlib
import logging
import socket
import time
from collections.abc import Callable

from genk8s_trainers.errors import Genk8sError, UserError, describe_error
from genk8s_trainers.launcher.agent import AgentOptions
from genk8s_trainers.launcher.rendezvous.protocol import RendezvousState
from genk8s_trainers.launcher.rendezvous.query import query
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS
from genk8s_trainers.runs.run import Outcome, StartupFailure
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

MAX_STARTUP_FAILURES = 10
MAX_ELASTIC_STARTUP_FAILURES = 100
"""An elastic job can do without one bad node, and its other pods may only be slow to start."""
_PAUSE_SECONDS = 5.0


def start_with_retries(start: Callable[[], Outcome | None], options: AgentOptions, out: str | None) -> Outcome | None:
    """Call `start`, and decide whether its failure is the whole job's or only this pod's.

    The job's failure is recorded and returned as its outcome. The pod's own is raised, so that Kubernetes starts a new
    pod.
    """
    deadline = time.monotonic() + STORE_PATIENCE_SECONDS
    while True:
        try:
            return start()
        except Exception as error:
            view, is_mistake = _query_rendezvous(options), isinstance(error, UserError)
            # Before any attempt, a mistake is probably in the job's own arguments, which every pod shares.
            if is_mistake and not (view.has_begun or _has_attempts(options, out)):
                return _end_job(Outcome(False, str(error), is_users_mistake=True), options, out)
            if isinstance(error, StoreError) and time.monotonic() < deadline:
                # With no store there is nowhere to count restarts, so this container waits instead.
                log.warning("%s", error)
                time.sleep(_PAUSE_SECONDS)
                continue
            limit = MAX_ELASTIC_STARTUP_FAILURES if options.min_nodes < options.max_nodes else MAX_STARTUP_FAILURES
            if (isinstance(error, StoreError) or _count(options, out, error) >= limit) and view.round is None:
                return _end_job(Outcome(False, f"A node keeps failing to start: {error}"), options, out)
            raise


def _has_attempts(options: AgentOptions, out: str | None) -> bool:
    with contextlib.suppress(Genk8sError):
        return out is not None and any(record.claim.job == options.job for record in Run(out).attempts())
    return False


def _count(options: AgentOptions, out: str | None, error: Exception) -> int:
    with contextlib.suppress(Genk8sError):
        if options.job and out:
            failure = StartupFailure(describe_error(error), socket.gethostname(), time.time())
            return Run(out).note_startup_failure(options.job, failure)
    return 0


def _end_job(outcome: Outcome, options: AgentOptions, out: str | None) -> Outcome:
    """Record the outcome and tell the rendezvous, so that the other pods end too."""
    with contextlib.suppress(Genk8sError):
        if options.job and out:
            Run(out).record_outcome(options.job, outcome)
    _query_rendezvous(options, outcome)
    return outcome


def _query_rendezvous(options: AgentOptions, outcome: Outcome | None = None) -> RendezvousState:
    return query(options.job, *options.rendezvous, outcome) if options.job and options.rendezvous else RendezvousState()
