"""Which signals ask a process to stop."""

import signal


def stop_signals(*from_terminal: signal.Signals) -> list[signal.Signals]:
    """SIGTERM, and those of a terminal's that the process was not started deaf to, as by `nohup` or a script's `&`."""
    return [signal.SIGTERM, *(number for number in from_terminal if signal.getsignal(number) != signal.SIG_IGN)]
