"""Whether a family takes `--input`. This imports no torch, so that `submit` can ask."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator

from genk8s_trainers.config import Config
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family

_KEY, _OURS = "sample.input", "genk8s_trainers"


def check_takes_input(family: Family) -> None:
    """Refuse an input that would be ignored: the family neither declares the setting anew, nor names it in its code."""
    if settings_of(family.schema)[_KEY] != settings_of(Config)[_KEY]:
        return
    if not any(map(_names_input, _sources_of(family))):
        raise UserError(f"{family.name} takes no input, as its code never reads config.{_KEY}. Leave out --input.")


def _sources_of(family: Family) -> Iterator[str | bytes]:
    yield from (source.content for source in family.pin_code().sources.values() if source.label != _OURS)
    # A task of one's own may inherit its sampler from an installed package.
    for parent in family.load_task().__mro__ if family.origin else ():
        if not parent.__module__.startswith(_OURS):
            with contextlib.suppress(OSError, TypeError):
                yield inspect.getsource(sys.modules[parent.__module__])


def _names_input(source: str | bytes) -> bool:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and node.attr == "input":
                return True
            if isinstance(node, ast.Constant) and node.value in ("input", _KEY):
                return True
    return False
