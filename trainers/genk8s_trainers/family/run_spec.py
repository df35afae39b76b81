"""What to train and where to keep it: the options that `genk8s run`, the launcher and a worker share."""

import argparse
import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from genk8s_trainers.config import Config
from genk8s_trainers.config.files import read_config_file
from genk8s_trainers.config.merge import parse_overrides
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import LOCAL_PRESET, Family, find_family
from genk8s_trainers.family.script import find_script, refuse_family_options
from genk8s_trainers.inputs import check_inputs, default_data_path
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.claiming import check_is_idle
from genk8s_trainers.runs.resuming import check_resumable
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.runs.settings import changes_between, latest_settings
from genk8s_trainers.store import CLIENT_RETRY_SECONDS, is_remote, open_store
from genk8s_trainers.utils.formatting import some_of
from genk8s_trainers.utils.process import usable_threads

log = logging.getLogger(__name__)

DEFAULT_PRESET_HELP = (
    f"The preset that a new run starts from; by default `{LOCAL_PRESET}`. A run keeps its own settings."
)


@dataclasses.dataclass
class RunSpec:
    family: Family
    config: Config
    out: str
    is_named: bool = True
    """Whether the user gave `--out`, and so means this very run."""
    kept: list[str] = dataclasses.field(default_factory=list)
    """The run's own settings that this command would not have given a new run, as `key=value`."""
    is_new: bool = False
    """Whether the run has not trained in exact mode yet, so that this job chooses what such a run keeps fixed."""
    may_cut: bool = False
    """Whether that includes `train.micro_batch`, which the user has not given."""

    def fit_to_job(self, most_ranks: int, has_gpus: bool | None = None) -> None:
        """Complete the settings for the job's largest size, and raise `UserError` if they do not allow it."""
        train = self.config.train
        if self.may_cut:
            train.cut_for(most_ranks)
        if self.is_new and train.exact and train.threads is None and has_gpus is not None:
            # The threads decide how a CPU rounds. They do not follow the processes, so that the job's size cannot.
            train.threads = 1 if has_gpus else usable_threads()
        self.config.check_world_size(most_ranks)

    @property
    def is_script(self) -> bool:
        return is_script(self.family.name)

    def open_run(self) -> Run:
        return Run(self.out, self.config.checkpoint.retry_seconds)

    def check(self, run: Run, job: str) -> None:
        """Find every mistake that needs neither torch nor a write to the run."""
        check_is_idle(run, job)
        check_resumable(run, self.family.name, self.config, self.is_named)
        check_inputs(self.config, run)
        if self.kept:
            log.info("The run keeps its own settings, not the preset's: %s.", some_of(self.kept, most=12))


def resolve_run_spec(
    family_name: str,
    preset: str | None,
    config_file: Path | None,
    overrides: Sequence[str],
    out: str | None,
    bucket: str | None = None,
    retry_seconds: float = CLIENT_RETRY_SECONDS,
    default_preset: str = LOCAL_PRESET,
    args: Sequence[str] = (),
) -> RunSpec:
    """`args` followed `--`. They are a script's own arguments, or more overrides of a family."""
    if is_script(family_name):
        script = find_script(family_name)
        refuse_family_options(preset, config_file)
        return RunSpec(script, script.configure(overrides, args), out or f"runs/{script.path.stem}", bool(out))
    overrides = [*overrides, *args]
    family, preset = find_family(family_name), preset or default_preset
    location = out or f"runs/{family.name}-{preset}"
    own = latest_settings(Run(location, retry_seconds), family.name)
    config, kept = family.resolve(preset, config_file, overrides, own), []
    if own is not None:
        with contextlib.suppress(UserError):
            fresh = dataclasses.asdict(family.resolve(preset, config_file, overrides))
            changes = (change for change in changes_between(fresh, config) if change.key != "train.threads")
            kept = [f"{change.key}={change.new}" for change in changes]
    complete_paths(config, bucket)
    may_cut = may_choose_micro_batch(own, config_file, overrides)
    return RunSpec(family, config, location, bool(out), kept, not (own and own.get("train.exact")), may_cut)


def may_choose_micro_batch(own: Mapping[str, Any] | None, config_file: Path | None, overrides: Sequence[str]) -> bool:
    """Not if the user gives one, nor in a run that has trained in exact mode. `own` holds the run's settings."""
    given = {*flatten(read_config_file(config_file) if config_file else {}), *parse_overrides(overrides)}
    return "train.micro_batch" not in given and not (own and own.get("train.exact"))


def split_args(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words before the first `--`, and those after it."""
    end = words.index("--") if "--" in words else len(words)
    return list(words[:end]), list(words[end + 1 :])


def complete_paths(config: Config, bucket: str | None = None) -> None:
    default_data_path(config, bucket)
    if config.data.path and not is_remote(config.data.path):
        # It is stored with the run, which may be evaluated from another folder.
        config.data.path = str(Path(open_store(config.data.path).url).absolute())


class Parser(argparse.ArgumentParser):
    """Raises `UserError` instead of exiting. It refuses abbreviated flags, which a new flag could make ambiguous."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_run_options(self) -> None:
        self.add_argument("family", help="A model family, path/to/file.py:Name, or a script.")
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Settings to override.")
        self.add_argument("--preset", help=DEFAULT_PRESET_HELP)
        self.add_argument("--config", type=Path, help="A YAML or JSON file of settings.")
        self.add_argument("--out", help="The run: a folder or an s3:// URL.")
        self.add_from_environment("--name", "GENK8S_NAME", "The `run` label of the metrics.")
        self.add_from_environment("--bucket", "GENK8S_BUCKET", "The platform's bucket, where a preset's data lie.")

    def add_from_environment(self, flag: str, variable: str, meaning: str, default: str | None = None) -> None:
        self.add_argument(flag, default=os.environ.get(variable) or default, help=f"{meaning} Also {variable}.")
