"""What the desk knows of a model family without importing torch, and how families are found."""

import dataclasses
import pkgutil
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genk8s_trainers.config import Config
from genk8s_trainers.config.files import read_config_file
from genk8s_trainers.config.merge import merge, parse_overrides
from genk8s_trainers.errors import UserError, unknown

if TYPE_CHECKING:
    from genk8s_trainers.engine.task import Task

ENTRY_POINT_GROUP = "genk8s.families"
LOCAL_PRESET = "demo"


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    summary: str
    schema: type[Config]
    task: str
    """`module:Class` of the family's `Task`, named so that torch loads only when it is needed."""
    preset_folder: Path
    """Holds one `<preset>.yaml` each."""
    main_preset: str
    """What `submit` trains by default."""

    @property
    def presets(self) -> list[str]:
        return sorted(path.stem for path in self.preset_folder.glob("*.yaml"))

    def resolve(self, preset: str, config_file: Path | None = None, overrides: Sequence[str] = ()) -> Config:
        """The defaults, then the preset, then the file, then the `key=value` overrides."""
        if preset not in self.presets:
            raise unknown(f"{self.name} preset", preset, self.presets)
        return merge(
            self.schema,
            read_config_file(self.preset_folder / f"{preset}.yaml"),
            read_config_file(config_file) if config_file else {},
            parse_overrides(overrides),
        )

    def restore(self, stored: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
        """A config as a run stored it, then the `key=value` overrides."""
        return merge(self.schema, stored, parse_overrides(overrides))

    def load_task(self) -> "type[Task[Any]]":
        try:
            task: type[Task[Any]] = pkgutil.resolve_name(self.task)
        except ModuleNotFoundError as error:
            raise missing_extra(error.name or "a package", self.name) from None
        return task


def missing_extra(module: str, extra: str) -> UserError:
    return UserError(f"This needs {module}, which is not installed. In the checkout, run: pip install '.[{extra}]'")


def _registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def family_names() -> list[str]:
    return sorted(_registered())


def find_family(name: str) -> Family:
    registered = _registered()
    if name not in registered:
        raise unknown("family", name, registered)
    family: Family = registered[name].load()
    return family
