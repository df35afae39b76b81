"""How a setting is declared: once, with its type, default, meaning and allowed values."""

import copy
import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from genk8s_trainers.config.values import SCALARS, is_supported, options_of
from genk8s_trainers.errors import UserError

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
    """One leaf of a config: `kind` is its type without `None`, or for a list its items' type.

    For a dictionary, a tuple, a union and the like it is `object`, and only `hint` tells the type.
    """

    kind: type
    optional: bool
    is_list: bool
    rules: Rules
    hint: Any

    @property
    def is_composite(self) -> bool:
        return self.kind is object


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
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def settings_of(schema: type) -> Mapping[str, Setting]:
    """Every setting of a config class, by dotted key."""
    # mypy refuses a class as the argument of a cached function, so callers go through this one.
    return _settings_of(schema)


@functools.cache
def _settings_of(schema: type) -> Mapping[str, Setting]:
    found: dict[str, Setting] = {}
    hints = _hints_of(schema)
    for field in dataclasses.fields(schema):
        hint, name = hints[field.name], f"{schema.__name__}.{field.name}"
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found |= {f"{field.name}.{key}": leaf for key, leaf in settings_of(hint).items()}
        elif is_supported(hint):
            found[field.name] = _setting_of(hint, field.metadata.get("rules", Rules("")))
        else:
            declared = hint.__name__ if isinstance(hint, type) else hint
            raise UserError(
                f"{name} is declared as {declared}, which a run cannot store.\n"
                "Use int, float, bool, str, Literal, or lists, tuples, unions and dicts (by str or int) of those."
            )
    return found


def _hints_of(schema: type) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(schema)
    except NameError as error:
        raise UserError(f"A type in {schema.__name__} is unknown: {error}. Import it at the top of its file.") from None
    undeclared = [hint for name, hint in hints.items() if name not in getattr(schema, "__dataclass_fields__", ())]
    if any((typing.get_origin(hint) or hint) is not typing.ClassVar for hint in undeclared):
        raise UserError(f"{schema.__name__} has settings, but is not a dataclass. Put @dataclass above it.")
    return hints


def _setting_of(hint: Any, rules: Rules) -> Setting:
    options = options_of(hint)
    others = [option for option in options if option is not types.NoneType]
    only = others[0] if len(others) == 1 else None
    parts = typing.get_args(only)
    is_list = typing.get_origin(only) is list and len(parts) == 1
    kind = parts[0] if is_list else only
    if typing.get_origin(only) is Literal and all(isinstance(part, str) for part in parts):
        rules = dataclasses.replace(rules, choices=rules.choices or parts)
    if kind in SCALARS:
        return Setting(kind, len(others) < len(options), is_list, rules, hint)
    return Setting(object, len(others) < len(options), False, rules, hint)


def flatten(nested: Mapping[str, Any], schema: type | None = None) -> dict[str, Any]:
    """Turn the nested or dotted form of a resolved config into dotted keys.

    With the `schema`, each setting is one value. Without it a dictionary looks like a section, and its entries get keys
    of their own, unless `nest` could not put it together again.
    """
    settings = settings_of(schema) if schema else {}

    def leaves(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            is_section = isinstance(value, Mapping) and value and all(str(each).isidentifier() for each in value)
            if is_section and prefix + name not in settings:
                yield from leaves(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(leaves(nest(nested) if schema else nested, ""))


def nest(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`. A config that is nested already stays as it is."""
    nested: dict[str, Any] = {}
    for key, value in dotted.items():
        *sections, name = key.split(".")
        owner = nested
        for section in sections:
            owner[section] = dict(owner[section]) if isinstance(owner.get(section), Mapping) else {}
            owner = owner[section]
        owner[name] = value
    return nested
