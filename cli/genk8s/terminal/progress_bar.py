"""Show the progress of a long command: as a bar on a terminal, and as log lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterator

from genk8s_trainers.utils.logging import log_to_stdout, mask_output
from genk8s_trainers.utils.progress import Progress


@contextlib.contextmanager
def showing_progress(label: str, as_json: bool) -> Iterator[Progress | None]:
    """Yield a callback that moves the bar, or None without a terminal. With `as_json`, other output goes to stderr."""
    from rich import progress

    log_to_stdout()
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        if not sys.stdout.isatty():
            yield None
            return
        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        with progress.Progress(*columns, transient=True) as bar:
            # Rich has replaced the streams. Mask the new ones, as a secret that it wraps over two lines would go
            # unnoticed.
            mask_output()
            line = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(line, completed=done, total=total)
