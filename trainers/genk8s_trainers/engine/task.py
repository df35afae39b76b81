"""What a family gives the engine: data, a model that returns its loss, and whatever else it has.

A task never sees a rank, a store or a cluster. Before each call the engine seeds the global generators of torch, NumPy
and Python. So a task simply uses them, and gets the same numbers however the run was interrupted or resized.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from genk8s_trainers.config import Config
from genk8s_trainers.data import Preparer
from genk8s_trainers.engine import schedules
from genk8s_trainers.engine.batches import over_phases, run_model, scalars_in
from genk8s_trainers.engine.datasets import Dataset, MapStyle
from genk8s_trainers.engine.ema import AveragedParts
from genk8s_trainers.engine.units import repeated_blocks
from genk8s_trainers.errors import UserError

if TYPE_CHECKING:
    from genk8s_trainers.interop.upstream import Original
    from genk8s_trainers.interop.weights import Weights

C = TypeVar("C", bound=Config)

Batch = dict[str, Tensor]
"""The usual batch. Tuples, text and nested values work too."""
Optimizers = Optimizer | Sequence[Optimizer]
File = tuple[str, bytes | memoryview]
"""A file name, whose extension tells its kind, and the file's content."""


class Companion(NamedTuple):
    """Another run of the same family. Its model is in eval mode, on the same device."""

    name: str
    task: "Task[Any]"
    model: nn.Module


class MadeUpData(NamedTuple):
    """Stands in for a training set that is not at hand. Only shapes and types matter."""

    sample: Any
    """One that `collate` takes."""
    derived: Mapping[str, Tensor] = {}
    size: int | None = None
    """How many samples the real set has, if that is known."""


class Task(ABC, Generic[C]):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Settings by preset name, for a task that is given as `file.py:Name` and so has no `Family`."""
    _averaged_parts: AveragedParts | None = None

    def __init__(self, config: C, derived: Mapping[str, Tensor]) -> None:
        """Must be quick and read no data: sampling builds a task far from the training set."""
        self.config = config
        self.derived = derived

    @classmethod
    def derive(cls, config: C) -> dict[str, Tensor]:
        """State computed from the data when a run begins, such as a codebook. Every checkpoint carries it."""
        return {}

    @classmethod
    def preparer(cls, config: C) -> Preparer | None:
        """How a user's files become records, for `genk8s prepare` and `genk8s_trainers.data.open_data`."""
        return None

    @classmethod
    def made_up_data(cls, config: C) -> MadeUpData | None:
        """For `genk8s plan` without the data. With None it calls `derive` and `load_data`."""
        return None

    @abstractmethod
    def load_data(self) -> Dataset | MapStyle:
        """Open the training set. `genk8s_trainers.inputs.fetch` turns a path or URL from the config into a path."""

    def collate(self, samples: list[Any]) -> Any:
        """Join the samples of a map-style data set into a batch."""
        try:
            batch = default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"Torch cannot join the samples into a batch: {error}.\n"
                "Return tensors of one shape from the data set, or pad them in the task's collate(samples)."
            ) from None
        return tuple(batch) if type(samples[0]) in (tuple, list) else batch

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A module that returns the mean loss over a batch.

        It gets a dictionary as keywords and a tuple as positional arguments. It may return a dictionary that includes
        `loss`, as Hugging Face models do; the other scalars in it are logged. A part whose parameters are all frozen
        keeps the mode that it gets here. Large frozen weights that are loaded here stay out of checkpoints; to tell
        them from random ones, this is called twice when a run begins.
        """

    def build_optimizer(self, model: nn.Module) -> Optimizers | Mapping[str, Optimizers] | None:
        """One optimiser, or a list of them that step on the same loss. None takes the one that `optim` describes.

        A dictionary names phases. In each step each phase, in order, gets its own pass, `model(..., phase=NAME)`, and
        its own update.
        """
        return None

    def phase_parameters(self, model: nn.Module) -> Mapping[str, Iterable[nn.Parameter]] | None:
        """Phases without `build_optimizer`: each gets an optimiser of its own, as `optim` describes it."""
        return None

    def only_trains(self, name: str) -> bool:
        """Whether the tensor of this name serves training alone, as a discriminator's do.

        `import` and `init.path` then take it where it fits, and otherwise leave it as `build_model` gave it.
        """
        return False

    def units(self, model: nn.Module) -> Sequence[nn.Module]:
        """The parts that `train.shard` gathers one by one, and that `train.checkpoint_activations` computes again."""
        return repeated_blocks(model)

    def lr_factor(self, step: float, total_steps: int) -> float:
        """What multiplies each parameter group's own rate in update `step`, counted from 0."""
        return schedules.lr_factor(self.config.schedule, step, total_steps, self.config.optim.lr)

    def averaged(self, part: nn.Module) -> nn.Module:
        """The model or a part of it with the averaged weights, frozen and in eval mode, to use as a teacher.

        It shares the average's memory, so it is always up to date. Call it in `begin_step`, or hand this method to the
        model and call it in `forward`.
        """
        if self._averaged_parts is None:
            raise UserError("The averaged weights do not exist yet in build_model. Call `averaged` in a later pass.")
        return self._averaged_parts.twin_of(part, shared=self)

    def begin_step(self, model: nn.Module, step: int) -> None:
        """Called before update `step`, counted from 0. For a loss that depends on it, fill a non-persistent buffer.

        It may also overwrite weights. A step that breaks off calls it again, which must give the same ones.
        """

    def decays(self, name: str, parameter: nn.Parameter) -> bool:
        """Whether `optim.weight_decay` applies to this parameter."""
        return parameter.ndim >= 2

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        """Draw `count` samples, as the files that a user wants. `model` is in eval mode and gradients are off."""
        raise self.no_sampler()

    @classmethod
    def can_sample(cls) -> bool:
        return cls.sample is not Task.sample

    @classmethod
    def no_sampler(cls) -> UserError:
        return UserError(f"{cls.__name__} has no `sample` method. Write one, or use the model through genk8s.load.")

    def usual_count(self) -> int:
        """What `sample` and `submit sample` take without --count."""
        return 16

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        """Some of the samples of a job that is split over pods. Override it if a sample depends on its number."""
        return self.sample(model, len(indices))

    def has_distinct_parts(self) -> bool:
        """Whether no two parts give a file of the same name, so that a job need not put each in its own folder."""
        return False

    def sample_with(self, companions: Sequence[Companion]) -> None:
        """Keep the runs of `genk8s sample --with` for the `sample` that follows. The config has admitted them."""
        raise UserError(f"{type(self).__name__} has no `sample_with` method. Write one, or leave out --with.")

    def preview(self, model: nn.Module, batch: Any) -> Iterator[File]:
        """A few files that show how training goes. `batch` is always the same `preview.count` training samples."""
        return self.sample(model, self.config.preview.count)

    def load_held_out(self) -> Dataset | MapStyle | None:
        """Samples that training never sees, in batches that `measure` takes."""
        return None

    def measure(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        """Scalar means over a held-out batch; evaluation averages them over the set."""
        # A copy is asked for the phases, because the task may hold on to the optimisers that it has built.
        built = copy.copy(self).build_optimizer(model) or self.phase_parameters(model)
        phases = list(built) if isinstance(built, Mapping) else [None]
        return over_phases({phase: scalars_in(run_model(model, batch, phase)) for phase in phases})

    def score(self, model: nn.Module) -> Mapping[str, float]:
        """Scores that are not means over batches, such as a distance between distributions."""
        return {}

    def load_real_pictures(self) -> Dataset | MapStyle | None:
        """What `draw_pictures` is compared with. A batch holds `pixels`: uint8 [count, height, width, 3]."""
        return None

    def drawn_count(self) -> int:
        """How many images evaluation draws. Return fewer than `eval.count` if each is made from one real image."""
        return self.config.eval.count

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        """Draw these of the `drawn_count` images, as uint8 [count, height, width, 3].

        If `guidance` is None, use the config's.
        """
        raise UserError(
            f"{type(self).__name__} has images to score against but no `draw_pictures`. Write it, or set eval.count=0."
        )

    @classmethod
    def import_settings(cls, original: "Original") -> Mapping[str, Any]:
        """For `genk8s import`: our settings, by dotted key, from the original project's keys, flags and weights."""
        return {}

    @classmethod
    def derive_imported(cls, config: C, weights: "Weights") -> dict[str, Tensor]:
        """Stands in for `derive` when a run begins from imported weights, perhaps far from the data."""
        return cls.derive(config)

    def import_weights(self, weights: "Weights") -> Mapping[str, Tensor]:
        """The original's tensors under the names of our model's."""
        return weights.network(self.config.sample.ema)

    def export(self, weights: "Weights") -> "Weights":
        """For `genk8s export`: our model's tensors as the original project loads them."""
        return weights


class IndexedTask(Task[C]):
    """A task whose samples depend on their numbers, as when classes take turns. It gives only `sample_part`."""

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        return self.sample_part(model, range(count))

    @abstractmethod
    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]: ...
