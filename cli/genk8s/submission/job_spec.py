"""What a job does and which resources it gets: the checked arguments of the TorchX component."""

import dataclasses
import re
import secrets
from typing import Any

from genk8s.cluster.lookup import default_run
from genk8s.submission.defaults import INSTALL_HINT, Defaults
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.merge import parse_overrides
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import DRILL
from genk8s_trainers.inputs import usual_data_path
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.store import is_remote

GRACE_SECONDS = 120
METRICS_PORT = 9400
OWN_MOUNTS = {"shared-memory": "/dev/shm", "scratch": "/tmp"}

_BASE_IMAGE = "base"
# Linux limits one argument to 128 KiB, and Kubernetes an object to about 1 MiB.
_MOST_TEXT_BYTES = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobSpec:
    """An empty `image` or `out` stands for the platform's default."""

    task: str = "train"
    family: str
    family_file: str = ""
    """`./file.py:Name` within `code_folder`, for a family that is not installed; or `./script.py`."""
    args: list[str] = dataclasses.field(default_factory=list)
    """A script's own arguments."""
    code_folder: str = ""
    code_key: str = ""
    requirements_file: str = ""
    lock_key: str = ""
    """Of the packages that pods install. The scheduler fills it in."""
    source: str = ""
    """The files to prepare, or the run to sample or score."""
    more_sources: list[str] = dataclasses.field(default_factory=list)
    companions: list[str] = dataclasses.field(default_factory=list)
    """Other runs to sample with."""
    step: WantedStep = None
    count: int | None = None
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of a sweep's `Search`."""
    data_name: str = ""
    """The name of the data set to prepare, which gives its default location."""
    preset: str
    """What a new run starts from. If empty, the family's main preset."""
    overrides: list[str]
    out: str
    is_named: bool = True
    """Whether the user gave `out`, rather than leaving it to the default."""
    name: str
    job_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    image: str
    min_nodes: int
    max_nodes: int
    gpus: int
    procs: int
    cpu: str
    memory: str
    env: dict[str, str]
    volumes: list[dict[str, Any]]
    grace: int

    def __post_init__(self) -> None:
        paths = [*OWN_MOUNTS.values(), *(volume["path"] for volume in self.volumes)]
        if taken := next((path for path in paths if paths.count(path) > 1), None):
            raise UserError(f"Something else is already mounted at {taken}. Give --volume another path.")
        if self.gpus and self.procs > self.gpus:
            raise UserError(f"--procs {self.procs} is more than the {self.gpus} GPUs of a node. Leave --procs out.")
        text = "".join([*self.overrides, *self.args, *self.env.values(), self.out, self.source, *self.companions])
        text += "".join([*self.more_sources, *self.search.get("vary", ()), self.search.get("metric", "")])
        if re.search("[\0\ud800-\udfff]", text):
            raise UserError("An argument is not UTF-8 text, which Kubernetes cannot carry. Retype it.")
        if len(text.encode()) > _MOST_TEXT_BYTES:
            raise UserError(
                f"The settings, arguments and --env are over {_MOST_TEXT_BYTES} bytes. Put large values in the bucket."
            )

    @property
    def nodes(self) -> str:
        return f"{self.min_nodes}:{self.max_nodes}"

    @property
    def trains(self) -> bool:
        return self.task == "train"

    @property
    def is_sweep(self) -> bool:
        return self.task == "sweep"

    @property
    def has_launcher(self) -> bool:
        """Whether its pods train, one run together or each a trial."""
        return self.trains or self.is_sweep

    @property
    def is_script(self) -> bool:
        return is_script(self.family)

    @property
    def image_kind(self) -> str:
        """Which of the platform's images it runs in by default."""
        return _BASE_IMAGE if self.family_file or self.family == DRILL else self.family

    @property
    def code_url(self) -> str:
        return self.code_key and f"{self.code_home}/{self.code_key}"

    @property
    def lock_url(self) -> str:
        return self.lock_key and f"{self.code_home}/{self.lock_key}"

    @property
    def local_family(self) -> str:
        return f"{self.code_folder}/{self.family_file}" if self.family_file else self.family

    @property
    def code_home(self) -> str:
        """Code is kept with the run, or with the data that it prepared."""
        return (self.source if self.task in ("sample", "eval") else self.out).rstrip("/")

    @property
    def metrics_port(self) -> int:
        """The metrics port that the pod declares, or 0 for none."""
        port = parse_overrides(self.overrides).get("metrics.port", str(METRICS_PORT))
        return int(port) if port.isdecimal() and self.has_launcher else 0

    def completed(self, defaults: Defaults, namespace: str | None) -> "JobSpec":
        if not self.image and not defaults.image_registry:
            raise UserError(f"Namespace {namespace} has no default image. Pass --image, or {INSTALL_HINT}.")
        if not self.out and not defaults.bucket:
            raise UserError(f"Namespace {namespace} has no default bucket. Pass --out, or {INSTALL_HINT}.")
        data = self.data_name and usual_data_path(defaults.bucket, self.data_name)
        out = self.out or data or default_run(defaults.bucket, self.name)
        image = self.image or defaults.image(self.image_kind)
        spec = dataclasses.replace(self, image=image, out=out, is_named=bool(self.out))
        if (spec.family_file or spec.requirements_file) and not is_remote(spec.code_home):
            flag = "--code" if spec.family_file else "--requirements"
            raise UserError(f"{flag} is uploaded to {spec.code_home}, which this machine cannot reach. Use s3://.")
        return spec


def new_name(family: str) -> str:
    stem = re.sub("[^a-z0-9]+", "-", family.lower().removesuffix(".py")).lstrip("-0123456789")[:30].rstrip("-")
    return f"{stem or 'train'}-{secrets.token_hex(3)}"
