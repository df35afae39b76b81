"""The short runs of a check, each stage in new processes, where nothing lingers from the stage before."""

import dataclasses
import functools
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from genk8s_trainers.config import Config
from genk8s_trainers.conformance.causes import behaviour_of, cause_of_difference
from genk8s_trainers.conformance.checks import STEPS, Check
from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.evaluation import evaluate
from genk8s_trainers.engine.frozen import digest_of
from genk8s_trainers.engine.loop import Loop
from genk8s_trainers.engine.previews import draw_previews
from genk8s_trainers.engine.setup import Training, set_up
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.trainer import Job
from genk8s_trainers.engine.worker import open_loop
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inference.samples import write_samples
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_attempt
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.formatting import some_of

_CPU = torch.device("cpu")
_BEHAVIOUR = "behaviour.json"

Verdict = tuple[Check, str | None]
"""A check, and what is wrong, if anything."""


class Trials:
    def __init__(self, family: Family, config: Config, folder: Path) -> None:
        self._family, self._settings, self._folder = family, dataclasses.asdict(config), folder
        self._alone = World.alone(_CPU)
        self._cause: str | None = None

    def alone(self) -> Iterator[Verdict]:
        loop = self._set_up("whole", self._alone)
        training = loop.training
        # A parameter that no pass uses is allowed, and gets no entry here.
        has_gradient: dict[str, bool] = {}

        def note(name: str, parameter: Tensor) -> None:
            has_gradient[name] = has_gradient.get(name) or (parameter.grad is not None and bool(parameter.grad.any()))

        for name, parameter in training.model.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(functools.partial(note, name))
        self._train(loop)
        allowed = STEPS - 2 if training.config.train.precision == "fp16" else 0
        if any(updater.skipped()["nonfinite"] > allowed for updater in training.updaters):
            yield Check.TRAINS, "The loss or a gradient is not finite. Look for a log, a root or a division at zero."
            return
        yield Check.TRAINS, None
        still = [name for name, has_one in has_gradient.items() if not has_one]
        yield Check.GRADIENTS, _naming(still, f"kept a gradient of zero for {STEPS} steps. Use them, or freeze them.")
        (self._folder / _BEHAVIOUR).write_text(json.dumps(behaviour_of(training)))
        self._train(self._set_up("resumed", self._alone, f"train.stop_at={STEPS // 2}"))
        self._train(self._set_up("exact-alone", self._alone, "train.exact=true"))

    def together(self, rank: int, size: int) -> Iterator[Verdict]:
        if rank == 0:
            yield from self.resumed()
        world = self._meet("meeting", rank, size)
        model = self._train(self._set_up("ranks", world)).model
        first, *others = world.gather(_digests(model.state_dict()))
        apart = [name for name in first if any(other.get(name) != first[name] for other in others)]
        advice = "differ between ranks. Keep what a forward pass changes in a persistent buffer, not in a parameter."
        yield Check.RANKS, _naming(apart, advice)
        self._train(self._set_up("exact-together", world, "train.exact=true"))
        world.barrier()
        if rank == 0:
            cause = self._cause or "Let nothing depend on the rank, or on which samples a process has seen before."
            advice = f"One process and {size} give other weights in exact mode. {cause}"
            yield Check.SIZE, None if self._weights("exact-alone") == self._weights("exact-together") else advice

    def sharded(self, rank: int, size: int) -> Iterator[Verdict]:
        """Alone, it gives the reason for a refusal. Several ranks must then end with the same weights."""
        world = self._meet(f"meeting-of-{size}", rank, size, parts=size)
        node = Node(rank, size, lambda: dist.FileStore(str(self._folder / f"node-of-{size}")))
        try:
            training = self._train(
                self._set_up(f"sharded-{size}", world, "train.exact=true", "train.shard=true", node=node)
            )
        except UserError as error:
            yield Check.SHARDING, str(error)
            return
        with training.layout.evaluating({}):
            evaluate(training.task, training.model, world, lambda: None)
        world.barrier()
        if self._weights("sharded-1") != self._weights(f"sharded-{size}"):
            yield Check.SHARDING, f"Sharded over one process and over {size}, it gives other weights in exact mode."

    def resumed(self) -> Iterator[Verdict]:
        trained = load_trained(self._run("whole"), world=self._alone)
        can_sample, out = trained.task.can_sample(), open_store(str(self._folder / "samples"))
        is_empty = can_sample and not write_samples(trained.task, trained.model, 2, out)
        self._cause = self._find_cause()
        training = self._train(self._set_up("resumed", self._alone))
        cause = self._cause or (
            "The data and the model repeat themselves, so look for state that an optimiser keeps outside its "
            "state_dict, or that begin_step or lr_factor keeps in the task."
        )
        is_same = self._weights("whole") == self._weights("resumed")
        yield Check.RESUME, None if is_same else f"A resumed run gives other weights. {cause}"
        if can_sample or type(training.task).preview is not Task.preview:
            draw_previews(training.task, training.model, training.dataset, _CPU)
        evaluate(training.task, training.model, self._alone, lambda: None)
        yield Check.SAMPLES, "`sample` yields no file. Yield a name and its bytes." if is_empty else None

    def _find_cause(self) -> str | None:
        config = self._family.restore(self._settings)
        restored = set_up(self._family.load_task(), config, self._run("whole"), self._alone)
        return cause_of_difference(json.loads((self._folder / _BEHAVIOUR).read_text()), behaviour_of(restored))

    def _meet(self, name: str, rank: int, size: int, parts: int = 1) -> World:
        world = World(rank, size, _CPU)
        world.meet(lambda: dist.FileStore(str(self._folder / name)))
        world.connect(parts)
        return world

    def _run(self, name: str) -> Run:
        return Run(str(self._folder / name))

    def _weights(self, name: str) -> str | None:
        return self._run(name).checkpoints.good()[0].weights_sha256

    def _set_up(self, name: str, world: World, *overrides: str, node: Node | None = None) -> Loop:
        run, family = self._run(name), self._family
        config = family.restore(self._settings, overrides)
        configure_torch(config.train)
        number = world.from_rank_0(
            lambda: begin_attempt(run, family.name, config, name, world.size, time.time()).number
        )
        self._attempt = Attempt(run.store, number)
        return open_loop(Job(name, family, config, run, (world.size,), node), number, world)

    def _train(self, loop: Loop) -> Training:
        ending = loop.train()
        loop.leave(is_orderly=True)
        loop.recorder.finish()
        self._attempt.end(ending.cause or Cause.ERROR)
        return loop.training


def _digests(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {name: digest_of(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _naming(names: list[str], fault: str) -> str | None:
    return f"{some_of(names)} {fault}" if names else None
