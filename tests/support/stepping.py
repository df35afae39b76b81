"""Single steps of the real loop, and counting the places where the host would wait for a GPU."""

import contextlib
import itertools
import time

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import World, pick_device
from genk8s_trainers.engine.trainer import Job
from genk8s_trainers.engine.worker import open_loop
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.claiming import begin_attempt
from tests.support.training import forget_default_group

_ATEN = torch.ops.aten
_NEED_VALUES = {_ATEN._local_scalar_dense, _ATEN.equal, _ATEN.nonzero, _ATEN.masked_select, _ATEN.bincount}
_NEED_VALUES |= {_ATEN._unique2, _ATEN.unique_dim, _ATEN.unique_consecutive, _ATEN._linalg_check_errors}
_INDEX = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_}
_COPIES = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}
_FROM_HOST = {torch.tensor, torch.Tensor.new_tensor}


@contextlib.contextmanager
def stepping(out, family, preset, *overrides):
    """Gives the loop, and a function that makes one update on a batch that is loaded already."""
    found = find_family(family)
    # The loop would draw a trial preview first, which takes a full-size model far longer than a step on a CPU.
    config = found.resolve(preset, None, ("preview.every_steps=0", *overrides))
    configure_torch(config.train)
    run = Run(str(out))
    attempt = begin_attempt(run, found.name, config, "stepping", 1, time.time())
    world = World.alone(pick_device(config.train.device))
    job = Job("stepping", found, config, run, (1,), Node(0, 1) if config.train.shard else None)
    loop = open_loop(job, attempt.number, world)
    try:
        batches = itertools.repeat(next(loop._start()))
        yield loop, lambda: loop._step(batches)
    finally:
        loop.leave(is_orderly=True)
        loop.recorder.finish()
        forget_default_group()


def host_waits(step):
    """The names of the calls in `step` that need a tensor's value, or send one from the host. It needs no GPU."""
    waits = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operator = func.overloadpacket
            by_mask = operator in _INDEX and any(index is not None and index.dtype == torch.bool for index in args[1])
            if by_mask or operator in _NEED_VALUES:
                waits.append(str(operator))
            return func(*args, **(kwargs or {}))

    class Methods(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in _COPIES | _FROM_HOST:
                waits.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Operators(), Methods():
        step()
    return waits
