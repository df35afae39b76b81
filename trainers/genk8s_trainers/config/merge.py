"""Merge layers of settings over a config class's defaults, checking every key and value."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from genk8s_trainers.config import values
from genk8s_trainers.config.files import Unquoted, parse_yaml, read_config_file
from genk8s_trainers.config.schema import Config
from genk8s_trainers.config.settings import Setting, flatten, settings_of
from genk8s_trainers.config.values import NULLS, SCALARS
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.secrets import holds_secret, is_secret_setting
from genk8s_trainers.utils.formatting import quoted

C = TypeVar("C", bound=Config)

_ALTERNATIVES = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Split `key=value` arguments. The value is kept as typed."""
    layer: dict[str, str] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"{quoted(override)} is not an override. Write key=value, such as train.steps=100.")
        # The order decides between a dictionary and one of its entries, so a repeated key takes its last place.
        layer.pop(key, None)
        layer[key] = Unquoted(value)
    return layer


def as_overrides(config: Config, layer: Mapping[str, Any]) -> dict[str, str]:
    """For each key that `layer` sets, the text of an override that gives it the value it has in `config`."""
    settings, resolved = settings_of(type(config)), flatten(dataclasses.asdict(config), type(config))
    texts = {}
    for key in _leaves(layer, settings):
        owner = _owner_of(key, settings) or key
        found = [resolved[key]] if key == owner else _entries_at(resolved[owner], key.removeprefix(f"{owner}."))
        for value in found:
            is_text = isinstance(value, str) and not settings[owner].is_composite
            texts[key] = value if is_text else as_yaml(value)
    return texts


def merge(schema: type[C], *layers: Mapping[str, Any]) -> C:
    """Build a checked config from `schema`'s defaults and `layers`, nested or dotted; later ones win.

    A secret is refused, unless the first layer holds it: that is the place for what a run has already stored.
    """
    settings, defaults = settings_of(schema), _defaults_of(schema)
    # OmegaConf has no unions of containers and no tuples of mixed types, so such settings are kept beside it.
    merged, composite = OmegaConf.structured(_plain_part_of(cast(Hashable, schema))), dict[str, Any]()
    given = [_leaves(layer, settings) for layer in layers]
    initial = {key: operator.attrgetter(key)(defaults) for key in settings}
    for layer in (initial, *given):
        scalar = {}
        for key, value in layer.items():
            if owner := _owner_of(key, settings):
                entry = key.removeprefix(f"{owner}.")
                composite[owner] = values.with_entry(owner, composite[owner], settings[owner].hint, entry, value)
            elif settings[key].is_composite:
                composite[key] = values.converted(key, value, settings[key].hint)
            else:
                scalar[key] = _prepare(key, value, settings[key])
        for key, other in _ALTERNATIVES.items():
            if scalar.get(key) is not None:
                scalar.setdefault(other, None)
        for key, value in scalar.items():
            try:
                OmegaConf.update(merged, _field_name(key), value, merge=False)
            except OmegaConfBaseException:
                raise _wrong_type(key, _unquote(value), settings[key]) from None

    plain = cast(dict[str, Any], OmegaConf.to_container(merged))
    final = {key: composite[key] if key in composite else _unquote(plain[_field_name(key)]) for key in settings}
    config, stored = cast(C, _filled(defaults, final)), given[0] if given else {}
    for key, leaf in settings.items():
        value = operator.attrgetter(key)(config)
        if value != stored.get(key) and values.as_json(value) != stored.get(key):
            _refuse_secrets_in(key, value)
        for entry, item in values.scalars_in(key, value):
            _check_rules(entry, item, leaf)
    config.check()
    return config


def with_file(config: Config, config_file: Path | None, overrides: Iterable[str]) -> dict[str, str]:
    """What the file and the overrides set, as overrides alone, for a process that cannot read the file."""
    in_file = as_overrides(config, read_config_file(config_file)) if config_file else {}
    typed = parse_overrides(overrides)
    return {key: text for key, text in in_file.items() if key not in typed} | typed


def refuse_secret(key: str, text: str) -> None:
    """Check an override whose setting's type is not known."""
    _refuse_secrets_in(key, text)
    parsed = None
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(UserError):
            parsed = parse_yaml(text, key)
    values.check_size(key, parsed)
    _refuse_secrets_in(key, parsed)


def _refuse_secrets_in(key: str, value: object) -> None:
    for entry, item in values.scalars_in(key, value):
        if (isinstance(item, str) and is_secret_setting(entry, item)) or (entry != key and holds_secret(entry)):
            raise UserError(
                f"{entry} holds a password or another secret, and settings are stored for all who can read the run.\n"
                "Read it from an environment variable instead; a job gets those from --secret."
            )


def _defaults_of(schema: type[C]) -> C:
    try:
        return schema()
    except TypeError as error:
        raise UserError(f"{schema.__name__} cannot be built: {error}. Give every setting a default.") from None


@functools.cache
def _plain_part_of(schema: Hashable) -> type:
    """A flat dataclass of the settings that are scalars or lists of them."""
    settings = settings_of(cast(type, schema))
    fields = [(_field_name(key), leaf.hint, MISSING) for key, leaf in settings.items() if not leaf.is_composite]
    return dataclasses.make_dataclass("Settings", fields)


def _field_name(key: str) -> str:
    return key.replace(".", "__")


def _filled(section: Any, final: Mapping[str, Any], prefix: str = "") -> Any:
    """A copy of a config or one of its sections, with these values."""
    fields = {}
    for field in dataclasses.fields(section):
        key, default = prefix + field.name, getattr(section, field.name, None)
        if field.init:
            is_section = dataclasses.is_dataclass(default)
            fields[field.name] = _filled(default, final, f"{key}.") if is_section else final.get(key, default)
    return dataclasses.replace(section, **fields)


def _owner_of(key: str, settings: Mapping[str, Setting]) -> str | None:
    """The dictionary of which `key` names an entry."""
    if key in settings:
        return None
    return next((name for name, leaf in settings.items() if key.startswith(f"{name}.") and leaf.is_composite), None)


def _entries_at(value: Any, path: str) -> list[Any]:
    """The entry that an override with this path sets, or nothing if a later layer has replaced its dictionary."""
    entries = {str(name): item for name, item in value.items()} if isinstance(value, Mapping) else {}
    first, dot, rest = path.partition(".")
    return [entries[path]] if path in entries else _entries_at(entries.get(first), rest) if dot else []


def as_yaml(value: Any) -> str:
    """JSON, with the characters escaped that YAML would refuse or take for a line break."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def _leaves(layer: Mapping[str, Any], settings: Mapping[str, Setting], prefix: str = "") -> dict[str, Any]:
    leaves = {}
    for name, value in layer.items():
        key = f"{prefix}{name}"
        if key in settings or _owner_of(key, settings):
            leaves[key] = value
            continue
        below = [known for known in settings if known.startswith(f"{key}.")]
        if below and isinstance(value, Mapping):
            leaves |= _leaves(value, settings, f"{key}.")
        elif below and value not in NULLS:
            raise UserError(f"{key} is a section, not a setting. Set one of its keys, such as {below[0]}.")
        elif not below:
            if isinstance(value, Mapping) and value:
                key += f".{next(iter(value))}"
            raise unknown("key", key, settings, "`genk8s config FAMILY --explain` lists the keys.")
    return leaves


def _prepare(key: str, value: Any, leaf: Setting) -> Any:
    """Put a value in the form that OmegaConf converts as a user would expect."""
    if leaf.optional and value in NULLS:
        return None
    if not leaf.is_list:
        return _prepare_scalar(key, value, leaf)
    if isinstance(value, str):
        value = parse_yaml(value if value.lstrip().startswith("[") else f"[{value}]", f"The value of {key}")
    if not isinstance(value, list | tuple):
        raise _wrong_type(key, value, leaf)
    return [_prepare_scalar(key, item, leaf) for item in value]


def _prepare_scalar(key: str, value: Any, leaf: Setting) -> Any:
    if not isinstance(value, str | int | float):
        raise _wrong_type(key, value, leaf)
    if leaf.kind is str:
        # Quoting hides ${...} and ??? from OmegaConf, which has no switch to leave them alone.
        return quote(str(value), safe="", errors="surrogateescape")
    try:
        return values.number_text(value, leaf.kind)
    except values.MisfitError:
        raise _wrong_type(key, value, leaf) from None


def _unquote(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    return unquote(value, errors="surrogateescape") if isinstance(value, str) else value


def _wrong_type(key: str, value: Any, leaf: Setting) -> UserError:
    wanted = SCALARS[leaf.kind]
    wanted = f"a list such as [1, 2], each item {wanted}" if leaf.is_list else wanted
    return UserError(f"{key} must be {wanted}{' or null' * leaf.optional}, not {quoted(value)}.")


def _check_rules(key: str, value: Any, leaf: Setting) -> None:
    rules = leaf.rules
    if isinstance(value, str):
        if rules.choices is not None and value not in rules.choices:
            raise unknown(f"value of {key}:", value, rules.choices)
    elif value is not None:
        if abs(value) >= 2**63 or math.isnan(value):
            raise UserError(f"{key} must be a finite number below 2^63, not {quoted(value)}.")
        if rules.minimum is not None and value < rules.minimum:
            raise UserError(f"{key} must be at least {rules.minimum:g}, not {value}.")
        if rules.maximum is not None and value > rules.maximum:
            raise UserError(f"{key} must be at most {rules.maximum:g}, not {value}.")
