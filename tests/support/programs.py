"""Finding and starting the real programs that tests talk to."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEST_FILES = ROOT / os.environ.get("GENK8S_TEST_FILES", "../shared")
"""Other projects' files, which this repository may not hold. A test that needs one skips without it."""


def program(name):
    """The path of a program that `make test` installed."""
    for folder in (Path(sys.executable).parent, ROOT / ".tools/programs/bin"):
        if (folder / name).exists():
            return str(folder / name)
    raise FileNotFoundError(f"{name} is not installed; `make test` installs it.")


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=120, pause=0.05):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what} after {seconds} s.")
        time.sleep(pause)
    return value


@contextlib.contextmanager
def running(command, log, **options):
    """Keep a server running for the length of a `with` block."""
    with Path(log).open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def genk8s(*arguments, check=True, **options):
    """Run the command as a user would."""
    result = subprocess.run([program("genk8s"), *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def invoke(*arguments):
    """Run the command in this process, which has loaded torch already. Errors are raised."""
    from typer.testing import CliRunner

    from genk8s.main import app

    logger = logging.getLogger("genk8s_trainers")
    before = logger.handlers, logger.propagate, logger.level
    try:
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])


def assert_refused(result, *words):
    """A user's mistake ends with exit code 2 and one or two lines that hold these words."""
    assert result.returncode == 2, result.stdout + result.stderr
    assert 1 <= len(result.stderr.strip().splitlines()) <= 2, result.stderr
    for word in words:
        assert word in result.stderr
