"""What a pod does when it cannot even join its job. One bad pod must not end a healthy job, nor restart for ever."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable

from genk8s_trainers.errors import Genk8sError, UserError, describe_error
from genk8s_trainers.launcher import protocol
from genk8s_trainers.launcher.node import Placement
from genk8s_trainers.launcher.protocol import Member, Presence, View
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS
from genk8s_trainers.runs.run import Outcome, StartupFailure
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

MAX_FALSE_STARTS = 10
MAX_ELASTIC_FALSE_STARTS = 100
"""An elastic job can do without one bad node, and its other pods may only be slow to start."""
_PAUSE_SECONDS = 5.0
_ANSWER_SECONDS = 5.0


def start_patiently(start: Callable[[], Outcome | None], placement: Placement, out: str | None) -> Outcome | None:
    """Like `start`, but a failure that is the job's becomes its outcome. One that a new pod may not have is raised."""
    deadline = time.monotonic() + STORE_PATIENCE_SECONDS
    while True:
        try:
            return start()
        except Exception as error:
            view, is_mistake = _glance(placement), isinstance(error, UserError)
            if is_mistake and not (view.has_begun or _has_attempts(placement, out)):
                return _end_job(Outcome(False, str(error), is_users_mistake=True), placement, out)
            if isinstance(error, StoreError) and time.monotonic() < deadline:
                # With no store there is nowhere to count restarts, so this container waits instead.
                log.warning("%s", error)
                time.sleep(_PAUSE_SECONDS)
                continue
            limit = MAX_ELASTIC_FALSE_STARTS if placement.min_nodes < placement.max_nodes else MAX_FALSE_STARTS
            if (isinstance(error, StoreError) or _count(placement, out, error) >= limit) and view.round is None:
                return _end_job(Outcome(False, f"A node keeps failing to start: {error}"), placement, out)
            raise


def _has_attempts(placement: Placement, out: str | None) -> bool:
    with contextlib.suppress(Genk8sError):
        return out is not None and any(record.claim.job == placement.job for record in Run(out).attempts())
    return False


def _count(placement: Placement, out: str | None, error: Exception) -> int:
    with contextlib.suppress(Genk8sError):
        if placement.job and out:
            failure = StartupFailure(describe_error(error), socket.gethostname(), time.time())
            return Run(out).note_startup_failure(placement.job, failure)
    return 0


def _end_job(outcome: Outcome, placement: Placement, out: str | None) -> Outcome:
    """So that the rendezvous and the other nodes end too."""
    with contextlib.suppress(Genk8sError):
        if placement.job and out:
            Run(out).record_outcome(placement.job, outcome)
    _glance(placement, outcome)
    return outcome


def _glance(placement: Placement, outcome: Outcome | None = None) -> View:
    """Call on the rendezvous without joining."""

    async def call(job: str, host: str, port: int) -> View:
        async with asyncio.timeout(_ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(host, port, limit=protocol.MAX_LINE_BYTES)
            with contextlib.closing(writer):
                member = Member(f"{socket.gethostname()}-failing", "", 0, time.time())
                presence = Presence(job, member, 1, 1, _ANSWER_SECONDS, is_leaving=True, outcome=outcome)
                writer.write(protocol.encode(presence))
                return protocol.decode_view(await protocol.receive(reader, _ANSWER_SECONDS))

    with contextlib.suppress(*protocol.BROKEN):
        if placement.job and placement.rendezvous:
            return asyncio.run(call(placement.job, *placement.rendezvous))
    return View()
