"""The settings that every family has. A family subclasses `Config` to add its own sections."""

from dataclasses import dataclass, field

from genk8s_trainers.config.best import WantedStep, is_higher_better
from genk8s_trainers.config.data import DataConfig, EvalConfig
from genk8s_trainers.config.settings import setting
from genk8s_trainers.config.tracking import TrackConfig
from genk8s_trainers.errors import UserError

PER_INVOCATION = ("train.stop_at", "train.device", "data.allow_change", "metrics.port")
"""These belong to one command or job, so the next one on the same run does not inherit them."""
MAX_MICRO_BATCHES, MAX_SAMPLES = 2**16, 10_000_000
"""These limits are far above real use. They catch a typing error before it fills the memory or a disk."""
SCHEDULES = (
    "constant",
    "constant_with_warmup",
    "cosine",
    "cosine_with_restarts",
    "inverse_sqrt",
    "linear",
    "polynomial",
)


@dataclass
class TrainConfig:
    steps: int | None = setting(1000, "Updates in the whole run. Setting it clears `train.epochs`.", minimum=1)
    epochs: int | None = setting(None, "Passes over the data. Setting it clears `train.steps`.", minimum=1)
    stop_at: int | None = setting(None, "Save and stop after this step, without changing the schedule.", minimum=1)
    global_batch: int = setting(64, "Samples in one update, over all processes.", minimum=1, maximum=2**24)
    micro_batch: int = setting(64, "Most samples in one forward pass; the rest is accumulated.", minimum=1)
    seed: int = setting(0, "Decides the first weights, the order of the data and all noise.", minimum=0)
    exact: bool = setting(False, "Get the same weights, bit for bit, from any sequence of world sizes.")
    threads: int | None = setting(
        None,
        "CPU threads a process. Null shares the cores out, but a new exact run takes all.",
        minimum=1,
        maximum=1024,
    )
    device: str = setting(
        "auto", "Where to compute; `auto` takes a GPU if there is one.", choices=("auto", "cpu", "cuda")
    )
    precision: str = setting("fp32", "Autocast type. `fp16` also scales the loss.", choices=("fp32", "bf16", "fp16"))
    tf32: bool = setting(True, "Let a GPU use TF32 for float32 products.")
    reduce_dtype: str = setting(
        "fp32",
        "The type in which ranks sum gradients. `bf16` halves the traffic, and rounds.",
        choices=("fp32", "bf16"),
    )
    compile: bool = setting(False, "Run the model through `torch.compile`; the run keeps the compiled code.")
    shard: bool = setting(False, "Cut the model, its gradients, the optimiser and the average over a node's processes.")
    checkpoint_activations: bool = setting(False, "Save memory by computing each block again in the backward pass.")
    channels_last: bool = setting(False, "Compute convolutions with the channels last, which GPUs prefer.")

    def cut_for(self, ranks: int) -> None:
        """Lower `micro_batch` if exact mode would leave some of these ranks without one."""
        if self.exact and -(-self.global_batch // self.micro_batch) < ranks <= self.global_batch:
            even = -(-self.global_batch // ranks)
            self.micro_batch = even if -(-self.global_batch // even) == ranks else self.global_batch // ranks

    def use_gpus(self, count: int) -> None:
        """A job that asked for GPUs never falls back to the CPU."""
        if count and self.device == "cpu":
            raise UserError("train.device=cpu would leave the job's GPUs idle. Leave out either that or --gpus.")
        self.device = "cuda" if count else self.device


@dataclass
class InitConfig:
    path: str | None = setting(
        None, "Fine-tune: begin from the averaged weights of this run, or from this file. It is read only once."
    )
    step: WantedStep = setting(None, "That run's checkpoint or snapshot, or `best`; null takes the newest.", minimum=0)


@dataclass
class OptimConfig:
    name: str = setting("adamw", "The optimiser.", choices=("adamw", "adamw8bit", "adam", "radam", "sgd"), fixed=True)
    lr: float = setting(1e-3, "Peak learning rate.", minimum=0)
    beta1: float = setting(0.9, "Decay of the first moment; SGD's momentum.", minimum=0, maximum=0.999999)
    beta2: float = setting(0.999, "Decay of the second moment.", minimum=0, maximum=0.999999)
    eps: float = setting(1e-8, "Added to the root of the second moment.", minimum=0)
    weight_decay: float = setting(0.0, "Decay of the tensors that the family selects, by default matrices.", minimum=0)
    clip_norm: float | None = setting(1.0, "Scale gradients down to this global L2 norm; 0 is off.", minimum=0)
    spike_norm: float | None = setting(
        None, "Skip an update whose norm before clipping reaches this; 0 is off.", minimum=0
    )
    spike_ratio: float | None = setting(
        None, "Skip an update whose norm is this many times that of recent updates; null is off.", minimum=1
    )
    spike_after: int = setting(100, "Updates at the start that the spike guards let through.", minimum=0)


@dataclass
class ScheduleConfig:
    name: str = setting("constant_with_warmup", "Shape of the learning rate.", choices=SCHEDULES)
    warmup_steps: int = setting(0, "Updates over which the rate rises from 0; `constant` ignores it.", minimum=0)
    first_update: int = setting(
        0, "The warm-up's number for the first update: 0 starts at rate 0, and 1 above it.", minimum=0, maximum=1
    )
    min_ratio: float = setting(0.0, "Where `cosine` ends, as a share of the peak.", minimum=0, maximum=1)
    cycles: float = setting(0.5, "Periods of `cosine`, or restarts of `cosine_with_restarts`.", minimum=0)
    decay_after: int | None = setting(
        None, "The update from which `inverse_sqrt` falls; null is the end of the warm-up.", minimum=1
    )
    drop_at: list[int] = setting([], "From each of these updates on, the rate is a tenth of what it was.", minimum=0)


@dataclass
class EmaConfig:
    decay: float | None = setting(
        None, "Keep a moving average of the weights and sample from it.", minimum=0, maximum=1
    )
    warmup: bool = setting(True, "Cap the decay of update n at (1 + n) / (10 + n).")
    first_update: int = setting(0, "That n for the first update.", minimum=0, maximum=1)


@dataclass
class CheckpointConfig:
    every_steps: int | None = setting(None, "Save at multiples of this step; 0 is off.", minimum=0)
    every_seconds: float | None = setting(
        None, "Save when the last save is this old; 0 is off. Null is 60, or more to keep the cost under 1%.", minimum=0
    )
    keep_last: int = setting(3, "Newest checkpoints to keep.", minimum=1)
    keep_trail: bool = setting(True, "Also keep older checkpoints, ever fewer with age, to go back to after a blow-up.")
    keep_every: int | None = setting(None, "Also save multiples of this step, and keep them for good.", minimum=0)
    keep_steps: list[int] = setting([], "Also save these steps, and keep them for good.", minimum=1)
    keep_best: str | None = setting(None, "Also keep the checkpoint with the best value of this score of evaluations.")
    maximize: bool | None = setting(None, "Whether that is the highest value. Null goes by the score's name.")
    snapshot_every: int | None = setting(
        None, "At multiples of this step, keep the averaged weights alone for good; 0 is off.", minimum=0
    )
    retry_seconds: float = setting(60.0, "How long a request to the store is retried before it fails.", minimum=0)

    @property
    def best_score(self) -> str:
        """The name in `keep_best` as an evaluation reports it, or nothing."""
        return (self.keep_best or "").removeprefix("eval/")

    @property
    def is_best_highest(self) -> bool:
        return is_higher_better(self.best_score) if self.maximize is None else self.maximize


@dataclass
class RecoveryConfig:
    max_failures: int = setting(3, "Failed attempts with no new step kept that fail the run.", minimum=1)
    hang_seconds: float = setting(120.0, "A rank that spends this long on one part of a step has hung.", minimum=1)
    long_hang_seconds: float = setting(3600.0, "The same for start-up, a preview or a save.", minimum=1)
    max_evictions: int = setting(3, "Most nodes that one job puts aside for bad hardware; 0 is off.", minimum=0)
    spare_nodes: int = setting(0, "Of a job's MAX nodes, this many wait as spares, but MIN always train.", minimum=0)
    slow_ratio: float = setting(2.0, "A node that computes this many times as long as the rest is slow.", minimum=1.2)
    slow_seconds: float = setting(300.0, "A node that stays slow for this long is put aside.", minimum=0)
    compare_bits: bool = setting(True, "Compare the ranks' checksums. False compares only the norms of their weights.")


@dataclass
class LogConfig:
    every_steps: int = setting(20, "Log, and record the mean of each scalar, at multiples of this step.", minimum=1)


@dataclass
class PreviewConfig:
    every_steps: int | None = setting(
        None, "Store previews at multiples of this step and at the end; 0 is off.", minimum=0
    )
    count: int = setting(16, "Samples in a preview.", minimum=1, maximum=2**20)


@dataclass
class MetricsConfig:
    port: int | None = setting(
        9400, "Port of /metrics, one per node; 0 takes any free one and null is off.", minimum=0, maximum=65535
    )


@dataclass
class SampleConfig:
    seed: int = setting(0, "Decides what `sample` and the previews draw.", minimum=0)
    batch: int = setting(64, "Samples drawn at once.", minimum=1, maximum=2**24)
    ema: bool = setting(True, "Use the averaged weights if the run has them.")
    input: str | None = setting(None, "What `sample` starts from, in a family that reads it: a path or an s3:// URL.")
    prompts: list[str] = setting([], "What `sample` draws, in turn, in a family that takes captions.")


@dataclass
class Config:
    train: TrainConfig = field(default_factory=TrainConfig)
    init: InitConfig = field(default_factory=InitConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    data: DataConfig = field(default_factory=DataConfig)
    log: LogConfig = field(default_factory=LogConfig)
    preview: PreviewConfig = field(default_factory=PreviewConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    track: TrackConfig = field(default_factory=TrackConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)

    def check(self) -> None:
        """Raise `UserError` if settings contradict each other. Families extend this."""
        if (self.train.steps is None) == (self.train.epochs is None):
            raise UserError("Set exactly one of train.steps and train.epochs.")
        if (ends := self.data.value_range) and (len(ends) != 2 or ends[0] >= ends[1]):
            raise UserError("data.value_range is the value of black and the higher one of white, as in 0,4095.")
        if self.train.global_batch > MAX_MICRO_BATCHES * self.train.micro_batch:
            raise UserError(
                f"train.global_batch={self.train.global_batch} takes over {MAX_MICRO_BATCHES} forward passes of "
                f"train.micro_batch={self.train.micro_batch} for one update. Lower the first, or raise the second."
            )
        if self.train.shard and self.optim.name == "adamw8bit":
            raise UserError(
                "adamw8bit quantises blocks that cross a tensor's rows, so its state cannot be sharded. "
                "Set optim.name=adamw, or train.shard=false."
            )
        if self.train.exact and self.train.reduce_dtype != "fp32":
            raise UserError(
                "Exact mode sums gradients as integers, since a sum in bf16 depends on the number of ranks. "
                "Set train.reduce_dtype=fp32, or train.exact=false."
            )
        if self.init.step is not None and self.init.path is None:
            raise UserError("init.step needs a run to take the step from. Add init.path=RUN.")
        if self.checkpoint.best_score and not self.eval.every_steps:
            raise UserError(
                "checkpoint.keep_best compares the scores of evaluations, and there are none.\n"
                "Set eval.every_steps, or checkpoint.keep_best=null."
            )
        self.eval.check()

    def inputs(self) -> dict[str, str | None]:
        """The paths or URLs that training reads, by key; None for one that is needed but not set."""
        needed = self.data.path is not None or self.data.name is not None
        return {"data.path": self.data.path} if needed else {}

    def starting_inputs(self) -> dict[str, str | None]:
        """Like `inputs`, but for files that are read only while the run has no checkpoint."""
        return {"init.path": self.init.path} if self.init.path else {}

    def use_bucket(self, bucket: str) -> None:
        """On a cluster, point settings that are not set into the platform's bucket, such as to <bucket>/weights."""

    def check_companion(self, other: "Config", name: str) -> None:
        """Raise `UserError` if the run `name` cannot be sampled `--with` this one. `submit` checks this in advance."""
        raise UserError("This family samples from one run at a time. Leave out --with.")

    def check_world_size(self, ranks: int) -> None:
        """Raise `UserError` if a step cannot be shared by this many processes."""
        train = self.train
        micro_batches = -(-train.global_batch // train.micro_batch)
        if train.exact and ranks > micro_batches:
            raise UserError(
                f"Exact mode cuts train.global_batch={train.global_batch} into {micro_batches} micro-batches, too few "
                f"for {ranks} processes. Lower train.micro_batch or use fewer processes."
            )
        if ranks > train.global_batch:
            raise UserError(
                f"train.global_batch={train.global_batch} leaves some of {ranks} processes without a sample. "
                "Raise it or use fewer processes."
            )
