"""The entrypoint of a pod: one node of an elastic job.

It exits 0 only when the last step is durable, 2 on a failure that no restart can mend, and 128 or above otherwise.
"""

import argparse
import logging
import re
import signal
import sys
import traceback

from genk8s_trainers.code import use_code
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import LOCAL_PRESET
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.launcher.false_starts import start_patiently
from genk8s_trainers.launcher.node import Placement, launch
from genk8s_trainers.launcher.protocol import DEFAULT_PORT
from genk8s_trainers.logs import log_to_stdout
from genk8s_trainers.pod import FAILED, LEFT, TRY_AGAIN, fail
from genk8s_trainers.request import Parser, resolve_request
from genk8s_trainers.runs.run import Outcome

log = logging.getLogger("genk8s_trainers")


def _parser() -> Parser:
    parser = Parser("python -m genk8s_trainers.launcher", __doc__)
    parser.add_run_options()
    parser.add_from_environment("--nodes", "PET_NNODES", "Nodes in the job: N or MIN:MAX.", "1")
    parser.add_from_environment("--procs", "PET_NPROC_PER_NODE", "Processes here; `auto` is one a GPU.", "auto")
    parser.add_argument("--gpus", type=int, default=0, help="GPUs that this node must have; it never trains without.")
    parser.add_from_environment("--rendezvous", "PET_RDZV_ENDPOINT", "HOST:PORT where the nodes meet.")
    parser.add_from_environment("--address", "GENK8S_ADDRESS", "This node's address, as the others reach it.")
    parser.add_from_environment("--job-id", "GENK8S_JOB_ID", "The same on all nodes, and new for each submission.")
    parser.add_argument("--default-preset", default=LOCAL_PRESET, help="For a new run without --preset.")
    parser.add_argument("--grace", type=float, help="Seconds from SIGTERM until workers that still save are killed.")
    parser.add_argument("--code", help="The URL of the user's code, as `submit --code` stored it.")
    return parser


def _placement(options: argparse.Namespace) -> Placement:
    nodes = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", options.nodes)
    if not nodes or not 1 <= int(nodes[1]) <= int(nodes[2] or nodes[1]):
        raise UserError(f"--nodes must be N or MIN:MAX, from 1, not {options.nodes!r}.")
    if not re.fullmatch(r"auto|[1-9]\d{0,3}", options.procs):
        raise UserError(f"--procs must be a number from 1 or `auto`, not {options.procs!r}.")
    placement = Placement(
        procs=None if options.procs == "auto" else int(options.procs),
        gpus=options.gpus,
        min_nodes=int(nodes[1]),
        max_nodes=int(nodes[2] or nodes[1]),
        address=options.address,
        job=options.job_id,
        name=options.name,
        grace_seconds=options.grace,
        always_name_ranks=True,
    )
    if placement.max_nodes > 1:
        endpoint = re.fullmatch(r"\[?(.+?)\]?(?::(\d{1,5}))?", options.rendezvous or "")
        if not endpoint or not options.job_id:
            raise UserError("Several nodes need --rendezvous HOST:PORT and --job-id, the same on each.")
        placement.rendezvous = (endpoint[1], int(endpoint[2] or DEFAULT_PORT))
    return placement


def _run(options: argparse.Namespace) -> Outcome | None:
    placement = _placement(options)

    def start() -> Outcome | None:
        if options.code:
            use_code(options.code)
        request = resolve_request(
            options.family,
            options.preset,
            options.config,
            options.overrides,
            options.out,
            options.bucket,
            RETRY_SECONDS,
            options.default_preset,
        )
        request.config.train.use_gpus(options.gpus)
        return launch(request, placement)

    try:
        return start_patiently(start, placement, options.out)
    except UserError as error:
        # The job has begun, so the mistake may be this pod's alone.
        raise Genk8sError(str(error)) from None


def main() -> int:
    # As a container's first process, it would ignore a signal that has no handler yet.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(LEFT))
    log_to_stdout()
    try:
        outcome = _run(_parser().parse_intermixed_args())
    except Genk8sError as error:
        return fail(str(error), FAILED if isinstance(error, UserError) else TRY_AGAIN)
    except Exception:
        return fail(traceback.format_exc(), TRY_AGAIN)
    if outcome is None:
        return LEFT
    if not outcome.succeeded:
        return fail(outcome.message, FAILED)
    log.info("%s", outcome.message)
    return 0


if __name__ == "__main__":
    sys.exit(main())
