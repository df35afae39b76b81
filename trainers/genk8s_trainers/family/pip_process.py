"""Running pip, and telling an index that is down from a mistake in what was asked of it."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.secrets import mask

_OUTAGE = re.compile(
    r"(?:Could not fetch URL \S+: (?!40[0-7]|41\d)|HTTP error (?=5|408|429)|due to an OSError: )(.*)"
    r"|(?:ReadTimeoutError|ProtocolError|IncompleteRead|ConnectionError|incomplete-download)\b(?!.*Retry).*$"
    r"|Wheel .* is invalid",
    re.MULTILINE,
)
_DENIAL = re.compile(r"\b40[13] (?:Client )?Error")
_MOST_CHARACTERS = 400


class IndexOutageError(Genk8sError):
    """The index did not answer, or a download broke off."""


class PipError(Genk8sError):
    """pip cannot do what was asked. The caller knows the fix, and raises a `UserError` with it."""

    def __init__(self, output: str, is_denied: bool) -> None:
        super().__init__(_cause_in(output))
        self.output = output
        self.is_denied = is_denied


def run_pip(program: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Run `python PROGRAM install ARGUMENTS`. All that the errors hold of its output is masked."""
    with tempfile.TemporaryDirectory() as scratch:
        # pip reports an index that fails as a package that is missing. Only its log tells the two apart.
        (log := Path(scratch, "log")).touch()
        quiet = ["--no-input", "--disable-pip-version-check", "--no-color", "--progress-bar=off", f"--log={log}"]
        ended = subprocess.run(
            [sys.executable, "-P", *program, "install", *quiet, *arguments],
            env={**(environment or os.environ), "PIP_QUIET": "0", "PIP_VERBOSE": "0", "PIP_USE_PEP517": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if ended.returncode == 0:
            return
        logged = log.read_text(errors="replace")
    output = mask(ended.stdout)
    if ended.returncode < 0:
        raise Genk8sError(f"pip was killed by signal {-ended.returncode}, perhaps for lack of memory.")
    lasting = "\n".join(line for line in f"{logged}\n{output}".splitlines() if "Retrying (" not in line)
    if outage := _OUTAGE.search(lasting):
        raise IndexOutageError(f"pip could not get the packages: {mask(outage[0])[:_MOST_CHARACTERS]}")
    raise PipError(output, bool(_DENIAL.search(lasting)))


def _cause_in(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line[7:] for line in lines if line.lower().startswith("error: ") and "Ignored the following" not in line]
    missing = [error for error in errors if error.startswith("No matching distribution")]
    # A build that fails ends with its exception, which says more than pip's own error.
    raised = [line for line in lines if re.match(r"[\w.]+(Error|Exception): ", line)]
    return (missing[-1:] or raised[-1:] or errors or lines[-1:] or ["pip failed"])[0][:_MOST_CHARACTERS].rstrip(".")
