"""The worker's side of the launcher: what runs in a process that the fork server has made."""

import dataclasses
import faulthandler
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from genk8s_trainers.errors import Genk8sError, UserError, describe_error
from genk8s_trainers.family import find_family
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.hardware.records import NodeCheck
from genk8s_trainers.launcher.link import Link, gloo_variables
from genk8s_trainers.launcher.orders import Commission
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.debugger import handle_breakpoints
from genk8s_trainers.utils.extras import needing_extra
from genk8s_trainers.utils.logging import log_to_stdout

log = logging.getLogger(__name__)

DUMP_STACK = signal.SIGUSR1


@dataclasses.dataclass(frozen=True)
class Probe:
    """What a node checks in a child of the fork server, because it needs torch or the family's code."""

    family: str
    code: PinnedCode
    config: dict[str, Any]
    wanted_gpus: int
    resumed: str | None = None
    """The run, if the data and the model are to be checked against its checkpoint."""
    procs: int | None = None
    may_compute: bool = True
    """Whether the devices are free, so that the node's check can try them."""

    def __call__(self, answer: Connection, keyboard: Connection | None) -> None:
        """Send the number of GPUs and the check of the node, or what is wrong."""
        log_to_stdout()
        handle_breakpoints(keyboard.fileno() if keyboard else None)
        multiprocessing.set_start_method("fork", force=True)
        found: dict[str, Any]
        try:
            gpus, check = self._check()
            found = {"gpus": gpus, "check": dataclasses.asdict(check)}
        except Genk8sError as error:
            kind = "store" if isinstance(error, StoreError) else "mistake" if isinstance(error, UserError) else "other"
            found = {"error": str(error), "kind": kind}
        except Exception as error:
            log.exception("The family's code failed before training began.")
            found = {"error": describe_error(error), "kind": "other"}
        answer.send_bytes(json.dumps(found).encode())

    def _check(self) -> tuple[int, NodeCheck]:
        with needing_extra("train"):
            from genk8s_trainers.distributed.torch_setup import configure_torch
            from genk8s_trainers.distributed.world import count_gpus, pick_device

            if is_script(self.family):
                return (gpus := count_gpus("auto")), self._check_node(gpus)
            from genk8s_trainers.engine.preflight import preflight
        self.code.install()
        family = find_family(self.family)
        family.load_task()
        config = family.restore(self.config)
        check = self._check_node(gpus := count_gpus(config.train.device))
        if check.failure:
            return gpus, check
        if not gpus:
            pick_device(config.train.device)
        if self.resumed:
            configure_torch(config.train)
            preflight(family, config, Run(self.resumed, config.checkpoint.retry_seconds), self.code.digests)
        return gpus, check

    def _check_node(self, gpus: int) -> NodeCheck:
        from genk8s_trainers.hardware.check import check_node

        return check_node(self.wanted_gpus, min(gpus, self.procs or gpus), may_compute=self.may_compute)


def work(
    commission: Commission,
    control: socket.socket,
    output: socket.socket,
    listener: socket.socket | None,
    keyboard: Connection | None,
) -> NoReturn:
    from torch.distributed import FileStore

    from genk8s_trainers.distributed.node import Node
    from genk8s_trainers.distributed.torch_setup import configure_torch
    from genk8s_trainers.engine.trainer import Job

    _send_output_to(output)
    handle_breakpoints(keyboard.fileno() if keyboard else None)
    # With the fork server's start method, Python would report a library's lock, such as tqdm's, as leaked when this
    # process ends.
    multiprocessing.set_start_method("fork", force=True)
    os.environ["LOCAL_RANK"] = str(commission.local_rank)
    for name, value in gloo_variables(commission.address).items():
        os.environ.setdefault(name, value)
    commission.code.install()
    family = find_family(commission.family)
    config = family.restore(commission.config)
    configure_torch(config.train, commission.local_size)
    run = Run(commission.out, config.checkpoint.retry_seconds)
    node = Node(commission.local_rank, commission.local_size, lambda: FileStore(commission.meeting_file))
    job = Job(commission.job, family, config, run, tuple(commission.world_sizes), node if config.train.shard else None)
    Link(control, listener).serve(job, commission.local_rank)


def _send_output_to(output: socket.socket) -> None:
    # New stream objects are needed, because the inherited ones still assume the kind of file that they were opened on.
    sys.stdout, sys.stderr = (
        open(os.dup2(output.fileno(), number), "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    log_to_stdout()
    faulthandler.enable(all_threads=False)
    faulthandler.register(DUMP_STACK, all_threads=True)
