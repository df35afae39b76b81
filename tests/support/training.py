"""Training the toy family inside the test's own process."""

import functools
import shutil
import tempfile
from pathlib import Path

from genk8s_trainers.family.run_spec import resolve_run_spec
from genk8s_trainers.runs import Run
from genk8s_trainers.store import open_store
from genk8s_trainers.store.records import read_all

TOY = f"{Path(__file__).with_name('toy_family.py')}:FAMILY"


def copy_toy(folder):
    """Put the toy among a user's files, for `from toy import Toy`."""
    for name in ("toy.py", "toy_family.py"):
        shutil.copy(Path(__file__).with_name(name), folder)


def train(out, *overrides, family=TOY, preset="demo"):
    from genk8s_trainers.engine.worker import train_alone

    request = resolve_run_spec(family, preset, None, overrides, str(out))
    try:
        return train_alone(request.family, request.config, request.out)
    finally:
        forget_default_group()


def forget_default_group():
    """A sharded run makes torch's default group, which would change what libraries do in later tests."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def copy_run(source, target):
    """Copy a run, or a folder of them, to a folder or to S3, and return the store of the copy."""
    origin, copy = open_store(str(source)), open_store(str(target))
    read_all(lambda key: copy.write(key, origin.read(key)), origin.sizes())
    return copy


def weights_of(out):
    return Run(str(out)).checkpoints.good()[0].weights_sha256


@functools.cache
def undisturbed_weights(*overrides):
    with tempfile.TemporaryDirectory() as folder:
        train(folder, *overrides)
        return weights_of(folder)
