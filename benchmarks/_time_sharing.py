"""Running whole programs in short turns, so that all of them meet the same changes in the machine's speed."""

import os
import signal
import time

from benchmarks._turns import shuffled
from tests.support.job import Process
from tests.support.programs import wait_for

TURN_SECONDS = 0.5


class Program(Process):
    """A command that is paused and resumed with all its processes. Its output tells how far it is."""

    def __init__(self, command, log):
        super().__init__(command, log, os.environ)
        self._turns = []

    def has_printed(self, text):
        has_ended = not self.is_running
        is_found = text in self.output
        assert is_found or not has_ended, f"It ended without printing {text!r}:\n{self.output}"
        return is_found

    def take_turn(self):
        begun = time.time()
        self.signal_all(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self.signal_all(signal.SIGSTOP)
        self._turns.append((begun, time.time()))

    def own_seconds(self, start, end):
        """How long it was allowed to run between two readings of `time.time()`."""
        return sum(max(0, min(end, paused) - max(start, resumed)) for resumed, paused in self._turns)

    def finish(self):
        self.signal_all(signal.SIGCONT)
        assert self.exit_code() == 0, self.output


def pause_at(programs, text):
    """Let the programs run at the same time, and pause each when it has printed `text`."""

    def are_all_paused():
        ready = [program for program in programs if program.has_printed(text)]
        for program in ready:
            program.signal_all(signal.SIGSTOP)
        return len(ready) == len(programs)

    wait_for(are_all_paused, repr(text), 900)


def take_turns_until(programs, text):
    """Run one paused program at a time, in a new order each round, until each has printed `text`."""

    def have_all_printed():
        behind = [program for program in programs if not program.has_printed(text)]
        for program in shuffled(behind):
            program.take_turn()
        return not behind

    wait_for(have_all_printed, repr(text), 900, pause=0)
