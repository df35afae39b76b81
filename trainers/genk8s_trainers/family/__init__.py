"""What the client knows of a model family without importing torch, and how families are found."""

import dataclasses
import pkgutil
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genk8s_trainers.config import Config
from genk8s_trainers.config.data import with_implied
from genk8s_trainers.config.files import read_config_file
from genk8s_trainers.config.merge import merge, parse_overrides
from genk8s_trainers.config.schema import PER_INVOCATION
from genk8s_trainers.config.settings import flatten, settings_of
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.family import from_file
from genk8s_trainers.family.pinning import PinnedCode
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.utils.extras import missing_extra

if TYPE_CHECKING:
    from genk8s_trainers.engine.task import Task

ENTRY_POINT_GROUP = "genk8s.families"
LOCAL_PRESET = "demo"
MAIN_PRESET = "main"
"""Stands for a family's `main_preset`."""
DRILL = "genk8s-drill"
"""The model of `genk8s drill`. It is found like any family, and listed nowhere."""

_NAME = re.compile(r"[A-Za-z0-9]([\w-]{0,61}[A-Za-z0-9])?", re.ASCII)
_from_files: dict[str, "Family"] = {}


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    summary: str
    schema: type[Config]
    task: str
    """`module:Class` of the family's `Task`, named so that torch loads only when it is needed."""
    preset_folder: Path | None
    """Holds one `<preset>.yaml` each."""
    main_preset: str
    """What `submit` trains by default."""
    preset_values: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict, compare=False)
    """Presets that have no file."""
    origin: str | None = None
    """`/path/to/file.py:Name`, filled in for a family that was found there."""

    @property
    def reference(self) -> str:
        """What finds this family in another process on this machine."""
        return self.origin or self.name

    @property
    def presets(self) -> list[str]:
        files = self.preset_folder.glob("*.yaml") if self.preset_folder else ()
        return sorted({path.stem for path in files} | set(self.preset_values))

    @property
    def can_sample(self) -> bool:
        """A family whose task is not loaded yet is taken to have a sampler, since asking would import torch."""
        return self.task.partition(":")[0] not in sys.modules or self.load_task().can_sample()

    def preset(self, name: str) -> Mapping[str, Any]:
        name = self.main_preset if name == MAIN_PRESET else name
        if name in self.preset_values:
            return self.preset_values[name]
        if self.preset_folder and name in self.presets:
            return read_config_file(self.preset_folder / f"{name}.yaml")
        raise unknown(f"{self.name} preset", name, self.presets)

    def resolve(
        self,
        preset: str,
        config_file: Path | None = None,
        overrides: Sequence[str] = (),
        own: Mapping[str, Any] | None = None,
    ) -> Config:
        """The defaults, the preset, the file, and then the `key=value` overrides.

        An existing run's `own` settings, by dotted key, take the place of the preset.
        """
        from_preset = self.preset(preset)
        given = (read_config_file(config_file) if config_file else {}, parse_overrides(overrides))
        if own is None:
            return merge(self.schema, {}, from_preset, *given)
        per_invocation = {key: value for key, value in flatten(from_preset).items() if key in PER_INVOCATION}
        return restore_config(self.schema, {**per_invocation, **own}, *given)

    def pin_code(self) -> PinnedCode:
        return PinnedCode.of(self.task.partition(":")[0], self.origin and from_file.module_of(self.origin))

    def restore(self, stored: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
        """A config as a run stored it, then the `key=value` overrides."""
        return restore_config(self.schema, stored, parse_overrides(overrides))

    def load_task(self) -> "type[Task[Any]]":
        try:
            task: type[Task[Any]] = pkgutil.resolve_name(self.task)
        except ModuleNotFoundError as error:
            if self.origin:
                raise from_file.missing_module(self.origin, error) from None
            raise missing_extra(error.name or "a package", self.name) from None
        return task


def restore_config(schema: type[Config], stored: Mapping[str, Any], *layers: Mapping[str, Any]) -> Config:
    """Merge `layers` over stored settings, without those that the family's code has dropped since."""
    known = {key: value for key, value in flatten(stored, schema).items() if key in settings_of(schema)}
    return merge(schema, with_implied(known), *layers)


def _registered() -> dict[str, EntryPoint]:
    drill = EntryPoint(DRILL, "genk8s_trainers.drill:FAMILY", ENTRY_POINT_GROUP)
    return {entry.name: entry for entry in (*entry_points(group=ENTRY_POINT_GROUP), drill)}


def family_names() -> list[str]:
    return sorted(_registered().keys() - {DRILL})


def find_family(name: str) -> Family:
    """The family that the user typed: an installed one's name, or `path/to/file.py:Name`, which is executed."""
    if is_script(name):
        raise UserError(
            f"{name} does not say which class to take, and this command needs a Task. Write it as {name}:Name.\n"
            "Only `genk8s run` and `genk8s submit` take a script."
        )
    if from_file.is_reference(name):
        return _load_file(name)
    registered = _registered()
    if name in registered:
        return _as_family(registered[name].load(), f"The entry point {name}", name)
    if name in _from_files:
        return _from_files[name]
    raise unknown("family", name, family_names(), f"Choose from {', '.join(family_names())}, or give file.py:Name.")


def find_stored_family(name: str) -> Family:
    """The family that a stored run names. It is installed, or in a file that this user has pointed to before."""
    if is_script(name):
        raise UserError(
            f"This is a run of the script {name[:80]}, and this command needs a Task (docs/own-family.md).\n"
            "Get the script's files with `genk8s output RUN --to DIR`."
        )
    if _NAME.fullmatch(name):
        if name in _from_files or name in _registered():
            return find_family(name)
        reference = from_file.recall(name)
        if reference and (family := _load_file(reference)).name == name:
            return family
    raise UserError(
        f"The run's family {name[:80]!r} is not installed, and a run never chooses code to execute. "
        "Point to its code with --family path/to/file.py:Name."
    )


def family_of_class(task: object) -> Family:
    """The family of a `Task` subclass that the caller holds. No other process can find it."""
    return _as_family(task, getattr(task, "__name__", type(task).__name__))


def _load_file(reference: str) -> Family:
    found, origin = from_file.load(reference)
    family = dataclasses.replace(_as_family(found, reference), origin=origin)
    if family.name in _registered():
        raise UserError(f"{reference} has the name of the installed family {family.name}. Rename it.")
    if not _NAME.fullmatch(family.name):
        raise UserError(f"{family.name!r} cannot name a family. Use up to 63 ASCII letters and digits.")
    _from_files[family.name] = family
    from_file.remember(family.name, origin)
    return family


def _as_family(found: object, described: str, name: str | None = None) -> Family:
    """A `Task` subclass is a family by itself: its type argument is the config, and it lists its own presets."""
    if isinstance(found, Family):
        return found
    # A module that subclasses Task has imported it already. Importing it here would load torch in the client.
    base = getattr(sys.modules.get("genk8s_trainers.engine.task"), "Task", None)
    if base is None or not isinstance(found, type) or not issubclass(found, base):
        raise UserError(f"{described} is neither a Task subclass nor a Family. See docs/own-family.md.")
    task = typing.cast("type[Task[Any]]", found)
    if task.__abstractmethods__:
        raise UserError(f"{described} lacks {', '.join(sorted(task.__abstractmethods__))}. See docs/own-family.md.")
    generics = (generic for parent in task.__mro__ for generic in vars(parent).get("__orig_bases__", ()))
    arguments = (argument for generic in generics for argument in typing.get_args(generic))
    schemas = (argument for argument in arguments if isinstance(argument, type) and issubclass(argument, Config))
    return Family(
        name=name or task.__name__.lower(),
        summary=(task.__doc__ or task.__name__).strip().splitlines()[0],
        schema=next(schemas, Config),
        task=f"{task.__module__}:{task.__qualname__}",
        preset_folder=None,
        main_preset=MAIN_PRESET if MAIN_PRESET in task.presets else LOCAL_PRESET,
        preset_values={LOCAL_PRESET: {}, **task.presets},
    )
