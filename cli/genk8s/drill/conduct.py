"""Running the checks until one fails, and cleaning up however the drill ends."""

import contextlib
import io
import os
import signal
import time
from collections.abc import Iterator
from types import FrameType

from genk8s.drill.checks import Checks
from genk8s.drill.results import CheckError, Outcome, Report, Result
from genk8s.drill.site import Site
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.utils.process import stop_signals


class _Interruptions:
    """A signal ends the checks at once, and the clean-up only when it is repeated."""

    def __init__(self) -> None:
        self.must_confirm = False

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._handle) for number in stop_signals(signal.SIGINT, signal.SIGHUP)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.must_confirm:
            self.must_confirm = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            self.must_confirm = False
            _tell("Still cleaning up. Ctrl-C again leaves the rest behind.")


def conduct(site: Site) -> Report:
    checks, began, interruptions = Checks(site).in_order(), time.monotonic(), _Interruptions()
    report = Report(dict.fromkeys(checks, Outcome(Result.NOT_RUN)))
    with interruptions.handled():
        try:
            for number, (name, check) in enumerate(checks.items(), 1):
                note(f"{site.plan.name}, check {number} of {len(checks)}: {name}")
                report.checks[name] = check()
        except Genk8sError as error:
            report.checks[error.check if isinstance(error, CheckError) else name] = Outcome(Result.FAILED, str(error))
        except KeyboardInterrupt:
            report.is_interrupted = True
        finally:
            interruptions.must_confirm = True
            report.checks["clean up"] = _clean_up(site)
    report.seconds = round(time.monotonic() - began, 1)
    return report


def _clean_up(site: Site) -> Outcome:
    _tell("Cleaning up.")
    errors = []
    try:
        # After Ctrl-C on a pipe or a closed terminal, printing a remark would fail, and end the clean-up.
        with contextlib.redirect_stderr(io.StringIO()):
            try:
                site.remove_job()
            except Genk8sError as error:
                errors.append(str(error))
            # A job that is still there may write again, so its files are then named as well.
            remains = site.remains() if errors else []
            site.remove_files()
    except Genk8sError as error:
        errors, remains = [*errors, str(error)], site.remains()
    except KeyboardInterrupt:
        errors, remains = [*errors, "It was interrupted."], site.remains()
    if errors:
        return Outcome(Result.FAILED, " ".join([*errors, *remains]))
    return Outcome(Result.OK, "Nothing is left.")


def _tell(text: str) -> None:
    """Unlike `note`, this is safe in a signal handler, and when nobody reads any more."""
    with contextlib.suppress(OSError):
        os.write(2, f"genk8s: {text}\n".encode())
