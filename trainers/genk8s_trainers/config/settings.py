"""How a setting is declared: once, with its type, default, meaning and allowed values."""

import copy
import dataclasses
import functools
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rules:
    doc: str
    choices: Sequence[str] | None = None
    minimum: float | None = None
    maximum: float | None = None
    fixed: bool = False


@dataclasses.dataclass(frozen=True)
class Setting:
    """One leaf of a config: `kind` is its type without `None`, or for a list its items' type."""

    kind: type
    optional: bool
    is_list: bool
    rules: Rules


def setting(
    default: T,
    doc: str,
    *,
    choices: Sequence[str] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    fixed: bool = False,
) -> T:
    """Declare a field of a config dataclass. A `fixed` one gives the weights their meaning, so a resume keeps it."""
    metadata = {"rules": Rules(doc, choices, minimum, maximum, fixed)}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def settings_of(schema: type) -> Mapping[str, Setting]:
    """Every setting of a config class, by dotted key."""
    # mypy refuses a class as the argument of a cached function, so callers go through this one.
    return _settings_of(schema)


@functools.cache
def _settings_of(schema: type) -> Mapping[str, Setting]:
    found: dict[str, Setting] = {}
    hints = typing.get_type_hints(schema)
    for field in dataclasses.fields(schema):
        hint = hints[field.name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= {f"{field.name}.{key}": leaf for key, leaf in settings_of(hint).items()}
            continue
        optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
        if optional:
            (hint,) = set(typing.get_args(hint)) - {types.NoneType}
        is_list = typing.get_origin(hint) is list
        kind = typing.get_args(hint)[0] if is_list else hint
        found[field.name] = Setting(kind, optional, is_list, field.metadata.get("rules", Rules("")))
    return found


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the nested form of a resolved config into dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": leaf for key, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat
