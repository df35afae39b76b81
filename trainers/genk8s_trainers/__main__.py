"""One worker, under torchrun, `torchx run dist.ddp` or Slurm, or alone."""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
import uuid
from typing import TYPE_CHECKING, NoReturn

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family.run_spec import Parser, RunSpec, resolve_run_spec
from genk8s_trainers.monitoring.status import Standing
from genk8s_trainers.runs.attempts import Attempt, Ending
from genk8s_trainers.runs.causes import COMPLETE, Cause
from genk8s_trainers.runs.claiming import begin_attempt
from genk8s_trainers.utils.extras import needing_extra
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.process import allow_many_open_files, apply_environment_defaults, exit_at_once

if TYPE_CHECKING:
    from genk8s_trainers.distributed.world import World

log = logging.getLogger("genk8s_trainers")

_STATUS_SECONDS = 1.0


class _Unsupervised:
    """Does for itself what our launcher does for its workers: claims the attempt, ends it, and serves metrics."""

    def __init__(self, spec: RunSpec, name: str | None) -> None:
        self._spec, self._name, self._run = spec, name, spec.open_run()
        self._started = time.time()
        self._attempt: Attempt | None = None
        # Each start is a job of its own: whoever restarts the workers also decides when to give up.
        self._job, self._code = uuid.uuid4().hex, spec.family.pin_code()
        self._lease = contextlib.ExitStack()

    def work(self) -> None:
        from torch.distributed import PrefixStore

        from genk8s_trainers.distributed.node import Node
        from genk8s_trainers.distributed.torch_setup import configure_torch
        from genk8s_trainers.distributed.world import count_gpus, place_from_environment, store_from_environment
        from genk8s_trainers.engine.preflight import preflight
        from genk8s_trainers.engine.trainer import Job
        from genk8s_trainers.engine.worker import Worker

        spec = self._spec
        rank, size, local_rank = place_from_environment()
        spec.fit_to_job(size, count_gpus(spec.config.train.device) > 0)
        self._code.install()
        procs = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if spec.config.train.shard and size > 1 and ("LOCAL_WORLD_SIZE" not in os.environ or size % procs):
            raise UserError("train.shard needs the same number of processes on every node. Set LOCAL_WORLD_SIZE to it.")
        configure_torch(spec.config.train, procs)
        if rank == 0:
            spec.check(self._run, self._job)
            preflight(spec.family, spec.config, self._run, self._code.digests)
            self._lease.enter_context(self._run.leases.held(self._job))
        open_store, node = functools.cache(store_from_environment), None
        if spec.config.train.shard:
            own = f"node-{rank - local_rank}"
            node = Node(local_rank, procs, lambda: PrefixStore(own, open_store())) if size > 1 else Node(0, 1)
        job = Job(self._job, spec.family, spec.config, self._run, (size,), node)
        self._worker = Worker(job, local_rank, self._end)
        if local_rank == 0:
            threading.Thread(target=self._export, name="metrics", daemon=True).start()
        self._worker.expect(self._worker.orders)
        self._worker.take_part(rank, size, open_store, self._claim)
        # Another thread has reported in this one's place, and ends the process.
        threading.Event().wait()

    def _claim(self, world: "World") -> None:
        from genk8s_trainers.distributed.torch_setup import configure_torch

        family, config = self._spec.family.name, self._spec.config
        if len(set(world.gather(self._code.digest))) > 1:
            raise UserError("The processes of this job have different code. Give every node the same files and genk8s.")
        if config.train.exact:
            config.train.threads = world.from_rank_0(lambda: config.train.threads)
            configure_torch(config.train)
        details = (family, config, self._job, world.size, self._started, self._code.digests)
        number = world.from_rank_0(lambda: begin_attempt(self._run, *details).number)
        self._attempt = Attempt(self._run.store, number)
        self._worker.orders.attempt.set_result(number)

    def _end(self, ending: Ending | None, standing: Standing) -> NoReturn:
        assert ending
        try:
            if ending.failure and not ending.failure.traceback:
                print(f"genk8s: {ending.failure.message}", file=sys.stderr)
            if self._attempt:
                with contextlib.suppress(Genk8sError):
                    self._attempt.end(ending.cause or Cause.NODE_LOST, ending.failure if ending.cause else None)
            # Without a launcher, nobody knows whether all parts of a sharded state are still there.
            if not self._spec.config.train.shard:
                self._worker.prepare_rescue()()
            self._worker.finish()
            # Under torchrun, one rank's exit may end the whole job. So all wait until the run's record is complete.
            self._worker.wait_for_peers()
            self._lease.close()
        except Exception:
            log.exception("The attempt could not be wound up.")
        exit_at_once(0 if ending.cause in COMPLETE else UserError.exit_code if ending.is_users_mistake else 1)

    def _export(self) -> None:
        from genk8s_trainers.monitoring.exporter import Exporter

        exporter = Exporter(self._spec, self._name)
        exporter.serve("0.0.0.0" if "MASTER_ADDR" in os.environ else "127.0.0.1")
        while True:
            if status := self._worker.status():
                exporter.update(status, self._worker.clock.idle_seconds)
            time.sleep(_STATUS_SECONDS)


def main() -> None:
    parser = Parser("python -m genk8s_trainers", __doc__)
    parser.add_run_options()
    log_to_stdout()
    allow_many_open_files()
    try:
        options = parser.parse_intermixed_args()
        spec = resolve_run_spec(
            options.family, options.preset, options.config, options.overrides, options.out, options.bucket
        )
        with needing_extra("train"):
            _Unsupervised(spec, options.name).work()
    except Genk8sError as error:
        print(f"genk8s: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    apply_environment_defaults()
    main()
