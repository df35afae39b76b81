"""A line from `genk8s plan` after a submit, for someone who is watching.

Counting takes seconds, most of them to import torch. So it runs in another process beside the submit, which never
waits for it, and a script, whose output is no terminal, gets none.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from genk8s.submission.job_spec import JobSpec
from genk8s.submission.settings import resolve, stored_settings
from genk8s.terminal.plan_summary import gist_of
from genk8s_trainers.family import find_family
from genk8s_trainers.monitoring.cards import card_named
from genk8s_trainers.planning.result import USUAL_CARD, Hardware

MOST_SECONDS = 15.0


@contextlib.contextmanager
def counting_gist(spec: JobSpec | None) -> Iterator[Callable[[], None]]:
    """Gives a function that prints the gist if there is one in time. Call it once the job exists."""
    # A user's own task may download or write, and must not be ended halfway through that.
    can_count = spec and spec.trains and spec.gpus and not spec.family_file and importlib.util.find_spec("torch")
    if not (can_count and sys.stdout.isatty()):
        yield lambda: None
        return
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + MOST_SECONDS
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_count, args=(spec, sender))
    process.start()
    sender.close()

    def show() -> None:
        print("Counting what it needs; the job does not wait for this, and Ctrl-C skips it.", end="", flush=True)
        line = ""
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            if receiver.poll(max(0.0, deadline - time.monotonic())):
                line = f"{receiver.recv_bytes().decode()} `genk8s plan` says more.\n"
        print(f"\r\x1b[K{line}", end="", flush=True)

    try:
        yield show
    finally:
        process.kill()
        process.join()
        receiver.close()


def _count(spec: JobSpec, answer: Connection) -> None:
    try:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        from genk8s_trainers.planning.plan import make_plan

        hardware = Hardware(spec.min_nodes, spec.procs, card_named(USUAL_CARD))
        plan = make_plan(find_family(spec.family), resolve(spec, stored_settings(spec)), hardware, finds_fit=False)
        answer.send_bytes(gist_of(plan).encode())
    finally:
        os._exit(0)
