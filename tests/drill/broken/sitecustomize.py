"""Breaks one part of genk8s in each process that has this folder on its PYTHONPATH. BROKEN_PART says which."""

import os
import sys

part, command = os.environ.get("BROKEN_PART"), " ".join(sys.orig_argv)

if part == "memory" and "genk8s_trainers.launcher" in sys.orig_argv:
    from genk8s_trainers.launcher.crew import Crew

    # The launcher forgets that its workers hold the newest step, so they neither go on from it nor save it.
    Crew._holders = lambda crew: []

if part == "arithmetic" and "multiprocessing.forkserver" in command:
    import torch

    import genk8s_trainers.launcher.preload

    multiply = torch.mm
    torch.mm = lambda left, right: multiply(left, right) + 1

if part == "optimizer" and "multiprocessing.forkserver" in command:
    import genk8s_trainers.launcher.preload  # noqa: F401
    from genk8s_trainers.engine import worker

    start_from_store = worker.start_from_store

    def start_without_momentum(*arguments):
        trainer = start_from_store(*arguments)
        for updater in trainer.training.updaters:
            for tensor in updater.optimizer.tensors().values():
                tensor.zero_()
        return trainer

    worker.start_from_store = start_without_momentum
