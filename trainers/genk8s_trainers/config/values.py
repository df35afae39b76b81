"""Giving a value the type that its setting declares: a scalar, or dictionaries, tuples, lists and unions of them."""

import contextlib
import decimal
import json
import re
import types
import typing
from collections import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from omegaconf import BooleanNode, FloatNode, IntegerNode
from omegaconf.errors import OmegaConfBaseException

from genk8s_trainers.config.files import MAX_DEPTH, Unquoted, parse_yaml
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import quoted

MAX_ITEMS = 100_000
NULLS = (None, "", "~", "null", "Null", "NULL", "None")
SCALARS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}

_NODES: dict[type, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode}
_CONTAINERS: dict[type, type] = {list: list, abc.Sequence: list, tuple: tuple, dict: dict, abc.Mapping: dict}
_ANYTHING = (types.NoneType, bool, int, float, str, list[Any], dict[str, Any])


class MisfitError(Exception):
    """The value is not of the type that was tried."""


def options_of(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type itself."""
    if hint is Any:
        return _ANYTHING
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return tuple(option for member in typing.get_args(hint) for option in options_of(member))
    return (hint,)


def is_supported(hint: Any) -> bool:
    """Whether every value of this type comes back the same from JSON."""
    if hint is Any or hint is types.NoneType or (isinstance(hint, type) and hint in SCALARS):
        return True
    if len(options := options_of(hint)) > 1:
        return all(map(is_supported, options))
    if typing.get_origin(hint) is Literal:
        return all(each is None or type(each) in SCALARS for each in typing.get_args(hint))
    container, parts = _shape(hint)
    if container is dict:
        keys = {type(each) for each in typing.get_args(parts[0])} if _is_literal(parts[0]) else {parts[0]}
        return len(parts) == 2 and keys in ({str}, {int}) and is_supported(parts[1])
    return container is not None and all(part is ... or is_supported(part) for part in parts)


def as_json(value: Any) -> Any:
    """A value as a run stores it: with lists for tuples, and text for the keys of dictionaries."""
    return json.loads(json.dumps(value))


def scalars_in(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each scalar, with the dotted key of the entry that holds it."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from scalars_in(f"{key}.{name}", item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from scalars_in(key, item)
    else:
        yield key, value


def number_text(value: Any, kind: type) -> str | int:
    """Put a number or a switch in the form that OmegaConf converts as a user would expect."""
    text = str(value).strip()
    if "$" in text or "?" in text or (kind is bool and text.lstrip("-").isdigit() and text not in ("0", "1")):
        raise MisfitError
    if kind is int and re.fullmatch(r"\d{1,18}(\.\d{1,18})?([eE]\+?\d\d?)?", text):
        number = decimal.Decimal(text)
        return int(number) if number == int(number) else text
    return text


def converted(key: str, value: Any, hint: Any) -> Any:
    """The value as the declared type. An override's text may spell a list or a dictionary in YAML."""
    shown = value
    for reading in _readings(key, value, options_of(hint)):
        check_size(key, reading)
        with contextlib.suppress(MisfitError):
            return _fit(reading, hint, is_strict=False)
        shown = reading if isinstance(reading, Mapping) else shown
    raise UserError(f"{key} must be {_described(hint)}, not {quoted(shown)}.")


def with_entry(key: str, current: Any, hint: Any, name: str, value: Any) -> dict[Any, Any]:
    """The dictionary `current` with the entry `name` set. Dots in it lead into inner dictionaries, if there are any."""
    if (parts := _dictionary_in(hint)) is None:
        raise UserError(f"{key} is not a dictionary, so it has no entry {quoted(name)}. Set {key} as a whole.")
    entries = dict(current) if isinstance(current, Mapping) else {}
    first, dot, rest = name.partition(".")
    goes_deeper = bool(dot and _dictionary_in(parts[1]) and name not in entries)
    try:
        own = _fit(first if goes_deeper else name, parts[0], is_strict=False)
    except MisfitError:
        raise UserError(f"Each key of {key} must be {_described(parts[0])}, not {quoted(name)}.") from None
    if own == "" or name.count(".") >= MAX_DEPTH:
        raise UserError(f"{quoted(name)} cannot name an entry of {key}. Write {key}.NAME=VALUE.")
    if goes_deeper:
        return entries | {own: with_entry(f"{key}.{own}", entries.get(own), parts[1], rest, value)}
    return entries | {own: converted(f"{key}.{own}", value, parts[1])}


def check_size(key: str, value: Any) -> None:
    """YAML's aliases let a small file stand for a huge value."""
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for each in level:
            items = each.values() if isinstance(each, Mapping) else each if isinstance(each, list | tuple) else ()
            if (count := count + len(items)) > MAX_ITEMS:
                raise UserError(f"{key} has over {MAX_ITEMS:,} items. Keep them in a file, and set its path instead.")
            inner += items
        if not (level := inner):
            return
    raise UserError(f"{key} is nested more than {MAX_DEPTH} deep. Make it flatter.")


def _shape(hint: Any) -> tuple[type | None, tuple[Any, ...]]:
    """The kind of container and the types in it. One that is declared without them holds anything."""
    origin = typing.get_origin(hint) or hint
    container = _CONTAINERS.get(origin) if isinstance(origin, type) else None
    bare: dict[type | None, tuple[Any, ...]] = {list: (Any,), tuple: (Any, ...), dict: (str, Any)}
    return container, typing.get_args(hint) or bare.get(container, ())


def _is_literal(hint: Any) -> bool:
    return typing.get_origin(hint) is Literal


def _dictionary_in(hint: Any) -> tuple[Any, ...] | None:
    return next((parts for container, parts in map(_shape, options_of(hint)) if container is dict), None)


def _readings(key: str, value: Any, options: Sequence[Any]) -> Iterator[Any]:
    """What the value may mean, the likeliest first."""
    if not isinstance(value, Unquoted):
        yield value
        return
    containers, text = {_shape(option)[0] for option in options}, value.strip()
    ends, takes_sequence = text[:1] + text[-1:], bool(containers & {list, tuple})
    if (text.startswith("[") and takes_sequence) or (text.startswith("{") and dict in containers):
        yield _parsed(key, text)
        return
    if ends in ('""', "''") and len(items := _parsed(key, f"[{text}]")) == 1:
        yield items[0]
    elif ends not in ('""', "''"):
        yield value
    if takes_sequence:
        yield _parsed(key, f"[{text[1:-1] if ends == '()' else text}]")


def _parsed(key: str, text: str) -> Any:
    parsed = parse_yaml(text, f"The value of {key}")
    check_size(key, parsed)
    for name, item in scalars_in("", parsed):
        # YAML takes `{a:1}` for the key `a:1` without a value.
        if isinstance(item, Unquoted) and not item and re.search("[:=]", name):
            raise UserError(f"{key} needs a colon and a space after each of its keys, as in '{key}={{a: 1, b: 2}}'.")
    return parsed


def _fit(value: Any, hint: Any, is_strict: bool) -> Any:
    """Of a union's members, one that the value already is wins over one to which it can be converted."""
    # A whole number also passes as a float, and anything as text, so those two come last.
    options = sorted(options_of(hint), key=lambda option: (option is str, option is float))
    for strictly in (True,) if is_strict or hint is Any else (False,) if len(options) == 1 else (True, False):
        for option in options:
            with contextlib.suppress(MisfitError):
                return _fit_option(value, option, strictly)
    raise MisfitError


def _fit_option(value: Any, hint: Any, is_strict: bool) -> Any:
    container, parts = _shape(hint)
    if container is dict and isinstance(value, Mapping):
        # JSON makes text of all keys. Only a declared type can bring a number back.
        if parts[0] is str and not all(isinstance(name, str) for name in value):
            raise MisfitError
        entries = {_fit(name, parts[0], False): _fit(item, parts[1], is_strict) for name, item in value.items()}
        if len(entries) == len(value):
            return entries
    elif container in (list, tuple) and isinstance(value, list | tuple):
        hints = parts[:1] * len(value) if container is list or parts[-1] is ... else parts
        if len(hints) == len(value):
            items = [_fit(item, part, is_strict) for item, part in zip(value, hints, strict=True)]
            return items if container is list else tuple(items)
    elif _is_literal(hint):
        for choice in parts:
            with contextlib.suppress(MisfitError):
                if _fit_scalar(value, type(choice), is_strict) == choice:
                    return choice
    elif container is None:
        return _fit_scalar(value, hint, is_strict)
    raise MisfitError


def _fit_scalar(value: Any, kind: type, is_strict: bool) -> Any:
    plain = _meaning_of(value) if isinstance(value, Unquoted) else value
    if kind is types.NoneType and plain is None:
        return None
    if kind is types.NoneType or not isinstance(value, str | int | float):
        raise MisfitError
    found = next((each for each in (bool, int, float, str) if isinstance(plain, each)), None)
    if is_strict and found is not kind and (found, kind) != (int, float):
        raise MisfitError
    if kind is str:
        return str(value)
    try:
        return _NODES[kind]().validate_and_convert(number_text(value, kind))
    except OmegaConfBaseException:
        raise MisfitError from None


def _meaning_of(text: str) -> Any:
    """What unquoted text is when no type decides. `no` and `007` are words."""
    if text in NULLS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,99})", text, re.ASCII):
        return int(text)
    is_number = re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text, re.ASCII)
    return float(text) if is_number else text


def _described(hint: Any) -> str:
    if hint is Any:
        return "a number, text, true, false, null, a list, or a dictionary whose keys are text"
    if len(options := options_of(hint)) > 1:
        return " or ".join(map(_described, options))
    container, parts = _shape(hint)
    if container is dict:
        return (
            f"a dictionary such as {{KEY: VALUE}} (each key {_described(parts[0])}; each value {_described(parts[1])})"
        )
    if container is list or (container and parts[-1] is ...):
        return f"a list (each item {_described(parts[0])})"
    if container:
        return f"a list of {len(parts)} ({'; '.join(map(_described, parts))})"
    return " or ".join(map(json.dumps, parts)) if parts else SCALARS.get(hint, "null")
