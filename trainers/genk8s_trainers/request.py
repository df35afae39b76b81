"""What to train and where to keep it: the options that `genk8s run`, the launcher and a worker share."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from genk8s_trainers.config import Config
from genk8s_trainers.config.files import read_config_file
from genk8s_trainers.config.merge import merge, parse_overrides
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import LOCAL_PRESET, Family, find_family
from genk8s_trainers.inputs import default_data_path
from genk8s_trainers.runs import Run
from genk8s_trainers.store import DESK_RETRY_SECONDS, is_remote, open_store

DEFAULT_PRESET_HELP = f"The preset to start from; by default `{LOCAL_PRESET}`, or the settings of a fork or an import."


@dataclasses.dataclass
class Request:
    family: Family
    config: Config
    out: str

    def open_run(self) -> Run:
        return Run(self.out, self.config.checkpoint.retry_seconds)


def resolve_request(
    family_name: str,
    preset: str | None,
    config_file: Path | None,
    overrides: Sequence[str],
    out: str | None,
    bucket: str | None = None,
    retry_seconds: float = DESK_RETRY_SECONDS,
    default_preset: str = LOCAL_PRESET,
) -> Request:
    family = find_family(family_name)
    out = out or f"runs/{family.name}-{preset or default_preset}"
    run = Run(out, retry_seconds)
    if preset is None and (base := run.base_config()) and run.family == family.name:
        from_file = read_config_file(config_file) if config_file else {}
        config = merge(family.schema, base, from_file, parse_overrides(overrides))
    else:
        config = family.resolve(preset or default_preset, config_file, overrides)
    default_data_path(config, bucket)
    if config.data.path and not is_remote(config.data.path):
        # It is stored with the run, which may be evaluated from another folder.
        config.data.path = str(Path(open_store(config.data.path).url).absolute())
    return Request(family, config, out)


class Parser(argparse.ArgumentParser):
    """Reports a mistake as every other is reported, and takes no abbreviations, which a new flag would break."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_run_options(self) -> None:
        self.add_argument("family", help="A model family, or path/to/file.py:Name.")
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Settings to override.")
        self.add_argument("--preset", help=DEFAULT_PRESET_HELP)
        self.add_argument("--config", type=Path, help="A YAML or JSON file of settings.")
        self.add_argument("--out", help="The run: a folder or an s3:// URL.")
        self.add_from_environment("--name", "GENK8S_NAME", "The `run` label of the metrics.")
        self.add_from_environment("--bucket", "GENK8S_BUCKET", "The platform's bucket, where a preset's data lie.")

    def add_from_environment(self, flag: str, variable: str, meaning: str, default: str | None = None) -> None:
        self.add_argument(flag, default=os.environ.get(variable) or default, help=f"{meaning} Also {variable}.")
