"""Showing how long work goes: a bar on a terminal, and log lines elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from genk8s_trainers.logs import log_to_stdout


@contextlib.contextmanager
def showing_progress(label: str, as_json: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Gives what takes the work done and its total, or None without a terminal. JSON keeps stdout to itself."""
    from rich.progress import MofNCompleteColumn, Progress

    log_to_stdout()
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        if not sys.stdout.isatty():
            yield None
            return
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True) as bar:
            line = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(line, completed=done, total=total)
