"""`breakpoint()` on a real terminal, and errors that recur, under `genk8s run`."""

import contextlib
import os
import pty
import subprocess
import sys
import threading
import time

from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.job import causes
from tests.support.programs import genk8s, wait_for
from tests.support.training import copy_toy

FAMILY = """
import itertools, os
from toy import Toy

class Stopping(Toy):
    def build_model(self):
        model, passes = super().build_model(), itertools.count()

        def hook(*_):
            answer = 42
            if os.path.exists("failed"):
                raise ValueError("no good")
            if next(passes) == 20:
                breakpoint()
                os.mknod("failed")

        model.register_forward_pre_hook(hook)
        return model
"""


@contextlib.contextmanager
def on_terminal(folder, *arguments):
    """Yields the process, with `screen()` for what it has shown, and `type(text)`."""
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-m", "genk8s", "run", *arguments], []
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=environment)
    os.close(theirs)

    def read():
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown.append(chunk)

    threading.Thread(target=read, daemon=True).start()
    process.screen = lambda: b"".join(shown).decode(errors="replace")
    process.type = lambda text: os.write(ours, text.encode())
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(process.screen())


def at_prompt(process):
    wait_for(lambda: process.screen().endswith("(Pdb) "), "the prompt")


def test_a_family_stops_at_a_breakpoint_and_an_error_that_recurs_ends_the_run(tmp_path):
    copy_toy(tmp_path)
    (tmp_path / "family.py").write_text(FAMILY)
    settings = ("recovery.hang_seconds=1", "recovery.max_failures=9", "metrics.port=null", "--out", "run")
    with on_terminal(tmp_path, "family.py:Stopping", *settings) as process:
        at_prompt(process)
        time.sleep(3)
        assert process.screen().endswith("(Pdb) ")
        process.type("p answer + 1000\n")
        wait_for(lambda: "1042" in process.screen(), "the answer")
        process.type("c\n")
        assert process.wait(120) == 1
        wait_for(lambda: "The same error came twice at step" in process.screen(), "the last line")
    assert causes(summarize(Run(str(tmp_path / "run")))) == ["error", "error"]


def test_a_script_stops_at_a_breakpoint_unless_it_has_several_processes(tmp_path):
    (tmp_path / "train.py").write_text("answer = 42\nbreakpoint()\nprint('went on')\n")
    with on_terminal(tmp_path, "train.py", "--procs", "1", "metrics.port=null") as process:
        at_prompt(process)
        process.type("p answer + 1000\n")
        wait_for(lambda: "1042" in process.screen(), "the answer")
        process.type("q\n")
        assert process.wait(60) == 1
        wait_for(lambda: "You left the debugger" in process.screen(), "the last line")
    shown = genk8s("run", "train.py", "--procs", 2, "metrics.port=null", cwd=tmp_path, timeout=60).stdout
    assert shown.count("To stop there, use `genk8s run --procs 1`.") == shown.count("went on") == 2
