"""Merge layers of settings over a config class's defaults, checking every key and value."""

import dataclasses
import decimal
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from genk8s_trainers.config.files import parse_yaml
from genk8s_trainers.config.schema import Config
from genk8s_trainers.config.settings import Setting, flatten, settings_of
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.secrets import is_secret_setting
from genk8s_trainers.utils.formatting import quoted

C = TypeVar("C", bound=Config)

_NULLS = (None, "", "~", "null", "Null", "NULL", "None")
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_ALTERNATIVES = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Split `key=value` arguments. The value is kept as typed."""
    layer = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"{quoted(override)} is not an override. Write key=value, such as train.steps=100.")
        layer[key] = value
    return layer


def merge(schema: type[C], *layers: Mapping[str, Any]) -> C:
    """Build a checked config from `schema`'s defaults and `layers`, nested or dotted; later ones win.

    A secret is refused, unless the first layer holds it: that is the place for what a run has already stored.
    """
    settings = settings_of(schema)
    merged = OmegaConf.structured(schema)
    given: set[str] = set()
    stored = _leaves(layers[0], settings) if layers else {}
    for layer in layers:
        values = {key: _prepare(key, value, settings[key]) for key, value in _leaves(layer, settings).items()}
        for key, other in _ALTERNATIVES.items():
            if values.get(key) is not None:
                values.setdefault(other, None)
        for key, value in values.items():
            try:
                OmegaConf.update(merged, key, value, merge=False)
            except OmegaConfBaseException:
                raise _wrong_type(key, _unquote(value), settings[key]) from None
        given |= values.keys()

    config = cast(C, OmegaConf.to_object(merged))
    for key in given:
        *sections, name = key.split(".")
        owner = functools.reduce(getattr, sections, config)
        setattr(owner, name, _unquote(getattr(owner, name)))
    for key, value in flatten(dataclasses.asdict(config)).items():
        for item in value if isinstance(value, list) else [value]:
            if value != stored.get(key):
                refuse_secret(key, item)
            _check_rules(key, item, settings[key])
    config.check()
    return config


def refuse_secret(key: str, value: object) -> None:
    if isinstance(value, str) and is_secret_setting(key, value):
        raise UserError(
            f"{key} holds a password or another secret, and settings are stored for all who can read the run.\n"
            "Read it from an environment variable instead; a job gets those from --secret."
        )


def _leaves(layer: Mapping[str, Any], settings: Mapping[str, Setting], prefix: str = "") -> dict[str, Any]:
    leaves = {}
    for name, value in layer.items():
        key = f"{prefix}{name}"
        below = [known for known in settings if known.startswith(f"{key}.")]
        if key in settings:
            leaves[key] = value
        elif below and isinstance(value, Mapping):
            leaves |= _leaves(value, settings, f"{key}.")
        elif below and value not in _NULLS:
            raise UserError(f"{key} is a section, not a setting. Set one of its keys, such as {below[0]}.")
        elif not below:
            if isinstance(value, Mapping) and value:
                key += f".{next(iter(value))}"
            raise unknown("key", key, settings, "`genk8s config FAMILY --explain` lists the keys.")
    return leaves


def _prepare(key: str, value: Any, leaf: Setting) -> Any:
    """Put a value in the form that OmegaConf converts as a user would expect."""
    if leaf.optional and value in _NULLS:
        return None
    if not leaf.is_list:
        return _prepare_scalar(key, value, leaf)
    if isinstance(value, str):
        value = parse_yaml(value if value.lstrip().startswith("[") else f"[{value}]", f"The value of {key}")
    if not isinstance(value, list):
        raise _wrong_type(key, value, leaf)
    return [_prepare_scalar(key, item, leaf) for item in value]


def _prepare_scalar(key: str, value: Any, leaf: Setting) -> Any:
    if not isinstance(value, str | int | float):
        raise _wrong_type(key, value, leaf)
    if leaf.kind is str:
        # Quoting hides ${...} and ??? from OmegaConf, which has no switch to leave them alone.
        return quote(str(value), safe="", errors="surrogateescape")
    text = str(value).strip()
    if "$" in text or "?" in text or (leaf.kind is bool and text.lstrip("-").isdigit() and text not in ("0", "1")):
        raise _wrong_type(key, value, leaf)
    if leaf.kind is int and re.fullmatch(r"\d{1,18}(\.\d{1,18})?([eE]\+?\d\d?)?", text):
        number = decimal.Decimal(text)
        return int(number) if number == int(number) else text
    return text


def _unquote(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    return unquote(value, errors="surrogateescape") if isinstance(value, str) else value


def _wrong_type(key: str, value: Any, leaf: Setting) -> UserError:
    wanted = _KIND_NAMES[leaf.kind]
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
