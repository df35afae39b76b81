"""Showing how long work goes: a bar on a terminal, and log lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterator

from genk8s_trainers.utils.logging import log_to_stdout, mask_output
from genk8s_trainers.utils.progress import Progress


@contextlib.contextmanager
def showing_progress(label: str, as_json: bool) -> Iterator[Progress | None]:
    """Gives the bar, or None without a terminal. JSON keeps stdout to itself."""
    from rich import progress

    log_to_stdout()
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        if not sys.stdout.isatty():
            yield None
            return
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(*columns, transient=True) as bar:
            # The bar has replaced the streams, and would wrap a secret over two lines.
            mask_output()
            line = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(line, completed=done, total=total)
