"""The entrypoint of a pod that prepares data, samples or scores. Pods meet only in the store, and may come and go.

It exits 0 only when the whole work is done, 2 on a failure that no restart can mend, and 128 or above otherwise.
"""

import argparse
import dataclasses
import logging
import sys
import traceback
from typing import TYPE_CHECKING
from urllib.parse import quote

from genk8s_trainers.config.best import parse_step
from genk8s_trainers.data.format import read_manifest
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import MAIN_PRESET, find_family
from genk8s_trainers.family.code_bundle import use_code
from genk8s_trainers.family.requirements import use_requirements
from genk8s_trainers.family.run_spec import Parser
from genk8s_trainers.inputs import default_data_path, sources_and_overrides
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.debugger import handle_breakpoints
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.pod import FAILED, TRY_AGAIN, fail, leave_on_sigterm
from genk8s_trainers.utils.process import apply_environment_defaults, exit_without_collecting

if TYPE_CHECKING:
    from genk8s_trainers.batch.prepare import Prepare
    from genk8s_trainers.batch.sample import Sample
    from genk8s_trainers.batch.score import Score

log = logging.getLogger("genk8s_trainers")


def _parser() -> Parser:
    parser = Parser("python -m genk8s_trainers.batch", __doc__)
    parser.add_argument("task", choices=("prepare", "sample", "eval"))
    parser.add_argument("source", help="The files to prepare, or the run to sample or score.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Settings to override, or more sources.")
    parser.add_argument("--out", help="Where the data or the samples go.")
    parser.add_argument("--family", help="The family to prepare for, or a run's own as path/to/file.py:Name.")
    parser.add_argument("--preset", default=MAIN_PRESET, help="The preset to prepare for.")
    parser.add_argument("--count", type=int, help="Samples to draw; by default the family's usual count.")
    parser.add_argument("--with", dest="companions", action="append", default=[], help="Another run to sample with.")
    parser.add_argument("--step", type=parse_step, help="The checkpoint's step, or best; by default the newest.")
    parser.add_argument("--procs", type=int, help="Processes here; by default one for each GPU, or one.")
    parser.add_argument("--gpus", type=int, default=0, help="GPUs that this pod must have; it never works without.")
    parser.add_argument("--code", help="The URL of the user's code, as `submit --code` stored it.")
    parser.add_argument("--requirements", help="The URL of the packages' lock, as `submit --requirements` stored it.")
    parser.add_from_environment("--job-id", "GENK8S_JOB_ID", "The same in all pods, and new for each submission.")
    parser.add_from_environment("--bucket", "GENK8S_BUCKET", "The platform's bucket, where pretrained files lie.")
    return parser


def _work(options: argparse.Namespace) -> "tuple[Prepare | Sample | Score, str]":
    """What to do, and the setting of its device."""
    from genk8s_trainers.batch.prepare import Prepare
    from genk8s_trainers.batch.sample import Sample
    from genk8s_trainers.batch.score import Score
    from genk8s_trainers.batch.shared_job import StoredModel

    needed = {"prepare": ("family", "out"), "sample": ("job_id", "out"), "eval": ("job_id",)}[options.task]
    if missing := [f"--{name.replace('_', '-')}" for name in needed if not getattr(options, name)]:
        raise UserError(f"{options.task} needs {' and '.join(missing)}.")
    if options.task == "prepare":
        family = find_family(options.family)
        more, overrides = sources_and_overrides(options.overrides)
        config = family.resolve(options.preset, None, overrides)
        default_data_path(config, options.bucket)
        config.train.use_gpus(options.gpus)
        work = Prepare(family.reference, dataclasses.asdict(config), options.source, options.out, more)
        return work, config.train.device
    run = options.source.rstrip("/")
    model = StoredModel(run, options.step, options.overrides, options.family, options.companions)
    shared_dir, train = f"{run}/jobs/{quote(options.job_id, safe='')}", model.train_settings()
    train.use_gpus(options.gpus)
    model.overrides, device = [*model.overrides, f"train.device={train.device}"], train.device
    if options.task == "sample":
        return Sample(model, shared_dir, options.count, options.out), device
    return Score(model, shared_dir, f"{run}/evaluations/features"), device


def _is_done(work: "Prepare | Sample | Score") -> bool:
    from genk8s_trainers.batch.prepare import Prepare
    from genk8s_trainers.batch.shared_job import SharedJob

    return (
        read_manifest(open_store(work.out)) is not None
        if isinstance(work, Prepare)
        else SharedJob(work.shared_dir).is_over()
    )


def main() -> int:
    leave_on_sigterm()
    log_to_stdout()
    exit_without_collecting()
    handle_breakpoints(None)
    try:
        options = _parser().parse_intermixed_args()
        # The packages come first, as they may replace some that the next imports load.
        if options.requirements:
            use_requirements(options.requirements)
        from genk8s_trainers.batch.processes import count_processes, helped_by
        from genk8s_trainers.distributed.world import require_gpus

        if options.code:
            use_code(options.code)
        work, device = _work(options)
        try:
            if options.gpus:
                require_gpus(options.gpus)
        except Genk8sError:
            # The job succeeds only when all its pods have, so one on a bad node must not fail for ever.
            if _is_done(work):
                return 0
            raise
        with helped_by(work, count_processes(options.procs, device)):
            log.info("%s", work.describe(work()))
    except Genk8sError as error:
        return fail(str(error), FAILED if isinstance(error, UserError) else TRY_AGAIN)
    except Exception:
        return fail(traceback.format_exc(), TRY_AGAIN)
    return 0


if __name__ == "__main__":
    apply_environment_defaults()
    sys.exit(main())
