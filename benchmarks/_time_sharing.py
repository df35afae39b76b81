"""Running whole programs in short turns, so that all of them meet the same changes in the machine's speed."""

import signal
import time

from benchmarks._turns import shuffled
from tests.support.programs import wait_for

TURN_SECONDS = 0.5


class Program:
    """Processes that are paused and resumed together. The first one's output tells how far they are."""

    def __init__(self, processes):
        self.processes = processes
        self._turns = []

    def signal(self, number):
        for process in self.processes:
            process.signal_all(number)

    def has_printed(self, text):
        for process in self.processes:
            assert process.popen.poll() in (None, 0), process.output
        has_ended = not self.processes[0].is_running
        is_found = text in self.processes[0].output
        assert is_found or not has_ended, f"It ended without printing {text!r}:\n{self.processes[0].output}"
        return is_found

    def take_turn(self):
        begun = time.time()
        self.signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self.signal(signal.SIGSTOP)
        self._turns.append((begun, time.time()))

    def own_seconds(self, start, end):
        """How long it was allowed to run between two readings of `time.time()`."""
        return sum(max(0, min(end, paused) - max(start, resumed)) for resumed, paused in self._turns)

    def finish(self):
        self.signal(signal.SIGCONT)
        for process in self.processes:
            assert process.exit_code() == 0, process.output


def pause_at(programs, text):
    """Let the programs run at the same time, and pause each when it has printed `text`."""

    def are_all_paused():
        ready = [program for program in programs if program.has_printed(text)]
        for program in ready:
            program.signal(signal.SIGSTOP)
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
