"""Leaving a request in a live run, and waiting for its answer."""

import contextlib
import time

from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt
from genk8s_trainers.runs.profiles import DONE, FAILED, Profile, Profiles, Request
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.utils.formatting import counted, duration

PAUSE_SECONDS = 0.5
LAST_WORD_SECONDS = 20.0
"""How long a trace may still arrive after its attempt has ended."""
_LONGEST_WAIT_SECONDS = 3600.0


def ask_for_profile(run: Run, steps: int, rank: int, wait: float) -> tuple[str, Profile]:
    """The profile's name, and its record. The run has `wait` seconds to take the request."""
    if is_script(run.family):
        raise UserError(
            f"{run.url} is a run of the script {run.family}, whose steps genk8s does not see.\n"
            "Use torch.profiler in the script, and write the trace to GENK8S_OUTPUT."
        )
    if not run.leases.seem_live():
        raise UserError(f"Nothing is training {run.url}, so there is no step to record. Start or resume it first.")
    profiles, request = Profiles(run.store), Request(steps, rank, time.time() + wait)
    if not profiles.ask(request):
        raise Genk8sError(f"Another request for a profile of {run.url} is waiting. Try again in a minute.")
    note(f"asked for {counted(steps, 'step')} of rank {rank}.")
    try:
        _await_taking(run, profiles, request, wait)
    finally:
        with contextlib.suppress(Genk8sError):
            if profiles.waiting() == request:
                profiles.clear_request()
    return request.id, _await_trace(run, profiles, request)


def _await_taking(run: Run, profiles: Profiles, request: Request, wait: float) -> None:
    deadline = time.monotonic() + wait
    while profiles.read(request.id) is None:
        if time.monotonic() > deadline:
            raise Genk8sError(
                f"Nobody took the request within {duration(wait)}, and it is withdrawn. {run.url} may be starting, "
                "recovering or ending, or its job may be of an earlier release of genk8s.\n"
                "See `genk8s inspect`, and try again with a longer --wait."
            )
        time.sleep(PAUSE_SECONDS)


def _await_trace(run: Run, profiles: Profiles, request: Request) -> Profile:
    """A step may take any time, so it waits for as long as the attempt lives."""
    attempt, seen_alive = Attempt(run.store, max(run.attempt_numbers(), default=0)), time.monotonic()
    deadline = seen_alive + _LONGEST_WAIT_SECONDS
    while not ((profile := profiles.read(request.id)) and profile.state in (DONE, FAILED)):
        if time.monotonic() > deadline:
            raise Genk8sError("The run took the request, but has stored no trace for an hour. See `genk8s logs`.")
        if time.monotonic() - seen_alive > LAST_WORD_SECONDS / 4:
            if (record := attempt.read(is_latest=True)) and record.cause is None:
                seen_alive = time.monotonic()
            elif time.monotonic() - seen_alive > LAST_WORD_SECONDS:
                raise Genk8sError("The attempt that took the request ended before it stored a trace. Ask again.")
        time.sleep(PAUSE_SECONDS)
    if profile.state == FAILED:
        raise Genk8sError(str(profile.error))
    return profile
