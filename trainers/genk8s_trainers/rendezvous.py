"""The server at which a job's nodes meet. It exits 0 when the job has ended, and may be restarted at any time."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
import time

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family.run_spec import Parser
from genk8s_trainers.launcher.rendezvous.protocol import DEFAULT_PORT
from genk8s_trainers.launcher.rendezvous.server import RendezvousServer
from genk8s_trainers.runs import Run
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.process import allow_many_open_files

log = logging.getLogger("genk8s_trainers")

_POLL_SECONDS = 5.0
_SHUTDOWN_SECONDS = 60.0


async def _serve(listener: socket.socket, run: Run | None, job: str) -> None:
    server = RendezvousServer(job)
    serving = asyncio.create_task(server.serve(listener))
    rounds, next_poll = server.rounds, 0.0
    while rounds.outcome is None:
        # Connected nodes report the job's end. The run is polled too, because the job may have ended while this server
        # was down.
        if run and time.monotonic() >= next_poll:
            with contextlib.suppress(Genk8sError):
                stored = await asyncio.to_thread(run.outcome, job)
                rounds.outcome = rounds.outcome or stored
            next_poll = time.monotonic() + _POLL_SECONDS
        await asyncio.sleep(0.1)
    log.info("The job has ended. %s", rounds.outcome.message)
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    while server.has_nodes and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    serving.cancel()


def _listen(host: str | None, port: int) -> socket.socket:
    try:
        if host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server((host or "", port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None


def main() -> int:
    parser = Parser("python -m genk8s_trainers.rendezvous", __doc__)
    parser.add_argument("--host", help="The address to listen on; by default all.")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT)
    parser.add_argument("--out", help="The run, in which the job's end is recorded.")
    parser.add_from_environment("--job-id", "GENK8S_JOB_ID", "Only nodes with this id are let in.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    log_to_stdout()
    allow_many_open_files()
    try:
        options = parser.parse_args()
        if not options.job_id:
            parser.error("--job-id is needed")
        listener = _listen(options.host, options.port)
        log.info("Listening on port %d.", listener.getsockname()[1])
        asyncio.run(_serve(listener, Run(options.out) if options.out else None, options.job_id))
    except Genk8sError as error:
        print(f"genk8s: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
