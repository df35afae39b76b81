"""The entrypoint of a pod of a sweep. Pods meet only in the store, and may come and go.

It exits 0 when the sweep has no more work for it, 2 on a failure that no restart can mend, and 128 or above otherwise.
"""

import argparse
import dataclasses
import logging
import sys
import traceback

from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.family import MAIN_PRESET, find_family
from genk8s_trainers.family.code_bundle import use_code
from genk8s_trainers.family.requirements import use_requirements
from genk8s_trainers.family.run_spec import Parser
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.launcher.agent import AgentOptions
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.run import Outcome
from genk8s_trainers.store import StoreError
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.sweeps.request import Request, Search
from genk8s_trainers.sweeps.summary import outcome_of, summarize_sweep
from genk8s_trainers.sweeps.trial import LeavingError
from genk8s_trainers.sweeps.worker import work_on
from genk8s_trainers.utils.debugger import handle_breakpoints
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.pod import FAILED, LEFT, TRY_AGAIN, fail, leave_on_sigterm
from genk8s_trainers.utils.process import exit_without_collecting

log = logging.getLogger("genk8s_trainers")


def _parser() -> Parser:
    parser = Parser("python -m genk8s_trainers.sweeps", __doc__)
    parser.add_argument("family", help="A model family, or path/to/file.py:Name.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Settings of every trial.")
    parser.add_argument("--preset", help="What the trials of a new sweep start from; by default the main one.")
    parser.add_argument("--out", required=True, help="The sweep: a folder or an s3:// URL.")
    search = parser.add_argument_group("the search, as in `genk8s sweep`")
    search.add_argument("--vary", action="append", default=[])
    search.add_argument("--metric", required=True)
    search.add_argument("--maximize", action="store_true", default=None)
    search.add_argument("--minimize", action="store_false", dest="maximize", default=None)
    search.add_argument("--trials", type=int)
    search.add_argument("--seed", type=int, default=0)
    search.add_argument("--halving", action="store_true")
    search.add_argument("--rungs", type=int)
    parser.add_argument("--job-id", required=True, help="The same in all pods, and new for each submission.")
    parser.add_argument("--procs", type=int, help="Processes of a trial; by default one for each GPU, or one.")
    parser.add_argument("--gpus", type=int, default=0, help="GPUs that this pod must have; it never trains without.")
    parser.add_argument("--grace", type=float, help="Seconds from SIGTERM until workers that still save are killed.")
    parser.add_argument("--code", help="The URL of the user's code, as `submit --code` stored it.")
    parser.add_argument("--requirements", help="The URL of the packages' lock, as `submit --requirements` stored it.")
    parser.add_from_environment("--index", "JOB_COMPLETION_INDEX", "This pod's number. Pod 0 stays to the end.", "0")
    parser.add_from_environment("--name", "GENK8S_NAME", "How the `run` label of the metrics begins.")
    parser.add_from_environment("--address", "GENK8S_ADDRESS", "This pod's address.")
    parser.add_from_environment("--bucket", "GENK8S_BUCKET", "The platform's bucket, where a preset's data lie.")
    return parser


def _work(arguments: argparse.Namespace) -> Outcome | None:
    """None if others will finish the sweep."""
    if arguments.requirements:
        use_requirements(arguments.requirements)
    if arguments.code:
        use_code(arguments.code)
    search = Search(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Search)})
    family = find_family(arguments.family)
    request = Request(family, arguments.preset, arguments.overrides, search, MAIN_PRESET, arguments.bucket)
    options = AgentOptions(
        procs=arguments.procs,
        gpus=arguments.gpus,
        address=arguments.address,
        name=arguments.name,
        grace_seconds=arguments.grace,
        always_name_ranks=True,
    )
    sweep = Sweep(arguments.out, RETRY_SECONDS)
    try:
        is_over = work_on(sweep, request, options, arguments.job_id, int(arguments.index))
    except (MissingGpuError, StoreError) as error:
        # Another node may do better, so this must not fail the job.
        raise Genk8sError(str(error)) from None
    except UserError as error:
        return Outcome(False, str(error), is_users_mistake=True)
    return outcome_of(summarize_sweep(sweep)) if is_over else None


def main() -> int:
    leave_on_sigterm()
    log_to_stdout()
    exit_without_collecting()
    handle_breakpoints(None)
    try:
        arguments = _parser().parse_intermixed_args()
        if outcome := _work(arguments):
            Run(arguments.out, RETRY_SECONDS).record_outcome(arguments.job_id, outcome)
    except LeavingError:
        return LEFT
    except Genk8sError as error:
        return fail(str(error), FAILED if isinstance(error, UserError) else TRY_AGAIN)
    except Exception:
        return fail(traceback.format_exc(), TRY_AGAIN)
    if outcome and not outcome.succeeded:
        return fail(outcome.message, FAILED)
    log.info("%s", outcome.message if outcome else "The other pods finish the sweep.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
