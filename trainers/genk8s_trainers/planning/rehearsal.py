"""The engine's own step for one rank of a job, on hollow tensors."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator

from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from genk8s_trainers.checkpoints.shards import Groups, plan_shards
from genk8s_trainers.config import Config
from genk8s_trainers.engine.batches import map_tensors
from genk8s_trainers.engine.building import build_model
from genk8s_trainers.engine.loop import Loop
from genk8s_trainers.engine.memory import lasting_bytes
from genk8s_trainers.engine.orders import Orders
from genk8s_trainers.engine.sampler import MicroBatch
from genk8s_trainers.engine.save_stats import SaveStats
from genk8s_trainers.engine.setup import Place, Training
from genk8s_trainers.engine.trainer import Job, Notes, Trainer
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import Family
from genk8s_trainers.monitoring.phase_clock import Clock
from genk8s_trainers.networks.shapes_only import without_weights
from genk8s_trainers.planning.hollow import Hollow
from genk8s_trainers.planning.inputs import Inputs
from genk8s_trainers.planning.like_cuda import like_cuda
from genk8s_trainers.planning.peers import CPU, LoneWorld, lone_node
from genk8s_trainers.planning.shapes import Shapes
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import DataOrigin
from genk8s_trainers.runs.prior_attempts import PriorAttempts
from genk8s_trainers.utils.formatting import binary_size
from genk8s_trainers.utils.tracebacks import located

_NO_ATTEMPTS = PriorAttempts(0.0, False, False, False, 0, None, [], [], False, {}, 0, {}, {})


@dataclasses.dataclass(frozen=True)
class Stage:
    """What all rehearsals of one plan share."""

    family: Family
    inputs: Inputs
    nodes: int
    procs: int
    is_gpu: bool
    shapes: Shapes = dataclasses.field(default_factory=Shapes)


@dataclasses.dataclass
class Step:
    memory: dict[str, int]
    """The bytes on the device when it is fullest, by what they hold."""
    flops_per_sample: float
    summed_bytes: int
    """Over the ranks that hold the same parameters."""
    exchanged_bytes: int
    """What FSDP gathers and scatters within the node."""
    guesses: list[str]

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


class Rehearsal:
    """Use `rehearsing` to get one."""

    def __init__(self, stage: Stage, config: Config, place: Place, run: Run, hollow: Hollow) -> None:
        self._hollow, self._steps, self._ranks = hollow, dict[tuple[int, int], Step](), stage.nodes * stage.procs
        task, dataset = stage.family.load_task()(config, stage.inputs.derived), stage.inputs.dataset
        model = build_model(task, CPU, config.train.seed)
        self.frozen_parameters = sum(each.numel() for each in model.parameters() if not each.requires_grad)
        self.weight_bytes = sum(each.nbytes for each in model.parameters())
        origin = DataOrigin(config.train.global_batch, len(dataset))
        self.training = Training(task, dataset, model, {}, origin, config.train.seed, place)
        job = Job("plan", stage.family, config, run, (self._ranks,), place.node)
        self._trainer = Trainer(job, self.training, CPU)
        self._trainer.notes = Notes(_NO_ATTEMPTS, SaveStats(), 0)
        self._world = LoneWorld(self._ranks, job.parts)
        # No rank is the writer, so nothing is stored.
        self._loop = Loop(self._trainer, self._world, Clock(), Orders(), writer=-1)
        for tensor in (*model.parameters(), *model.buffers()):
            hollow.storages.of(tensor)
        self._mark_forward(model)
        hollow.must_be_resizable = config.train.shard

    def step(self, size: int, passes: int) -> Step:
        """A step of this many micro-batches of this size."""
        if (size, passes) not in self._steps:
            try:
                if self.training.updaters.are_the_tasks_own and not self._steps:
                    # Their state does not exist until they have stepped.
                    self._step(size, 1)
                self._steps[size, passes] = self._step(size, passes)
            except Genk8sError:
                raise
            except Exception as error:
                raise self._cannot_count(error) from None
        return self._steps[size, passes]

    def file_bytes(self, groups: Groups) -> list[int]:
        """What each rank writes when these tensors are saved."""
        written = [0] * self._ranks
        for shard in plan_shards(self.training.layout.outline(groups), self._ranks):
            written[shard.rank] += shard.bytes
        return written

    def _step(self, size: int, passes: int) -> Step:
        hollow, training, sums, batch_bytes = self._hollow, self.training, self._world.sums, list[int]()

        def own_copy(tensor: Tensor) -> Tensor:
            batch_bytes.append(tensor.nbytes)
            return tensor.clone()

        with _disable_current_modes():
            batch = map_tensors(own_copy, next(self._trainer.loader.load(range(1), [MicroBatch(0, size)]))[0])
        # The second pass finds the gradients of the first, and each later one needs the same as the second.
        parts = [MicroBatch(number * size, size) for number in range(min(passes, 2))]
        self._loop.share = dataclasses.replace(self._loop.share, micro_batches=parts)
        # By the last step, all that a task switches on during a run is on.
        training.state.step, sums.summed_bytes = training.total_steps - 1, 0
        hollow.begin_counting()
        self._loop._step(iter([[batch] * len(parts)]))

        lasting, activations = lasting_bytes(training), hollow.storages.activation_bytes_at_peak
        rest = hollow.storages.peak_bytes - sum(lasting.values()) - activations
        # All of a step's micro-batches are on the device at once.
        activations += (passes - 1) * sum(batch_bytes)
        memory = lasting | {"gradients": max(rest, 0), "activations": activations + min(rest, 0)}
        flops, exchanged = hollow.flops / (size * len(parts)), hollow.exchanged_bytes * passes // len(parts)
        return Step(memory, flops, sums.summed_bytes, exchanged, list(hollow.guesses))

    def _mark_forward(self, model: nn.Module) -> None:
        """The hooks are no methods, since `Task.averaged` copies a model with all that its hooks are bound to."""
        storages, outer = self._hollow.storages, list[bool]()

        def enter(*_: object) -> None:
            outer.append(storages.is_in_forward)
            storages.is_in_forward = True

        def leave(*_: object) -> None:
            storages.is_in_forward = outer.pop()

        model.register_forward_pre_hook(enter)
        model.register_forward_hook(leave, always_call=True)

    def _cannot_count(self, error: Exception) -> UserError:
        guesses, state = self._hollow.guesses, binary_size(sum(lasting_bytes(self.training).values()))
        why = f"It needs values that a plan does not compute, at {next(iter(guesses))}. " if guesses else ""
        return UserError(
            f"The model's step could not be counted. {why}It ended in {located(error).splitlines()[0]}\n"
            f"Its {self.training.parameter_count:,} trainable parameters and their state take {state} on a device, "
            "before gradients and activations. For the rest, train a few steps with train.stop_at=20."
        )


@contextlib.contextmanager
def rehearsing(stage: Stage, config: Config) -> Iterator[Rehearsal]:
    with contextlib.ExitStack() as stack:
        run, hollow = Run(stack.enter_context(tempfile.TemporaryDirectory())), Hollow(stage.shapes)
        node = stack.enter_context(lone_node(stage.procs)) if config.train.shard else None
        for context in (without_weights(), like_cuda() if stage.is_gpu else contextlib.nullcontext(), hollow.acting()):
            stack.enter_context(context)
        try:
            rehearsal = Rehearsal(stage, config, Place(CPU, node), run, hollow)
        except Genk8sError:
            raise
        except Exception as error:
            raise UserError(
                f"The model could not be built for a plan, in which large weights hold only zeros: {located(error)}"
            ) from None
        yield rehearsal
