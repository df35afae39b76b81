"""The entrypoint of a pod: one node of an elastic job.

It exits 0 only when the last step or a script's output is durable, 2 on a failure that no restart can mend, and 128 or
above otherwise. A script's own arguments follow `--`.
"""

import argparse
import logging
import re
import signal
import sys
import traceback

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import LOCAL_PRESET
from genk8s_trainers.family.code_bundle import use_code
from genk8s_trainers.family.requirements import use_requirements
from genk8s_trainers.family.run_spec import Parser, resolve_run_spec, split_args
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.launcher.agent import AgentOptions, launch
from genk8s_trainers.launcher.rendezvous.protocol import DEFAULT_PORT
from genk8s_trainers.launcher.startup_failures import start_with_retries
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.utils.debugger import handle_breakpoints
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.pod import FAILED, LEFT, TRY_AGAIN, fail
from genk8s_trainers.utils.process import exit_without_collecting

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
    parser.add_argument("--requirements", help="The URL of the packages' lock, as `submit --requirements` stored it.")
    return parser


def _options(arguments: argparse.Namespace) -> AgentOptions:
    nodes = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", arguments.nodes)
    if not nodes or not 1 <= int(nodes[1]) <= int(nodes[2] or nodes[1]):
        raise UserError(f"--nodes must be N or MIN:MAX, from 1, not {arguments.nodes!r}.")
    if not re.fullmatch(r"auto|[1-9]\d{0,3}", arguments.procs):
        raise UserError(f"--procs must be a number from 1 or `auto`, not {arguments.procs!r}.")
    options = AgentOptions(
        procs=None if arguments.procs == "auto" else int(arguments.procs),
        gpus=arguments.gpus,
        min_nodes=int(nodes[1]),
        max_nodes=int(nodes[2] or nodes[1]),
        address=arguments.address,
        job=arguments.job_id,
        name=arguments.name,
        grace_seconds=arguments.grace,
        always_name_ranks=True,
    )
    if options.max_nodes > 1:
        endpoint = re.fullmatch(r"\[?(.+?)\]?(?::(\d{1,5}))?", arguments.rendezvous or "")
        if not endpoint or not arguments.job_id:
            raise UserError("Several nodes need --rendezvous HOST:PORT and --job-id, the same on each.")
        options.rendezvous = (endpoint[1], int(endpoint[2] or DEFAULT_PORT))
    return options


def _run(arguments: argparse.Namespace, args: list[str]) -> Outcome | None:
    options = _options(arguments)

    def start() -> Outcome | None:
        if arguments.requirements:
            use_requirements(arguments.requirements)
        if arguments.code:
            use_code(arguments.code)
        spec = resolve_run_spec(
            arguments.family,
            arguments.preset,
            arguments.config,
            arguments.overrides,
            arguments.out,
            arguments.bucket,
            RETRY_SECONDS,
            arguments.default_preset,
            args,
        )
        spec.config.train.use_gpus(arguments.gpus)
        return launch(spec, options)

    try:
        return start_with_retries(start, options, arguments.out)
    except UserError as error:
        # The job has begun, so the mistake may be this pod's alone. The exit code of a plain error lets it start again.
        raise Genk8sError(str(error)) from None


def main() -> int:
    # As a container's first process, it would ignore a signal that has no handler yet.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(LEFT))
    log_to_stdout()
    exit_without_collecting()
    handle_breakpoints(None)
    try:
        own, args = split_args(sys.argv[1:])
        outcome = _run(_parser().parse_intermixed_args(own), args)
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
