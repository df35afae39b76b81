"""Whether a family takes `--input` and `--prompt`. This imports no torch, so that `submit` can ask."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence

from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import as_yaml
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family

FLAGS = {"input": "--input", "prompts": "--prompt"}
"""The settings under `sample` that every config has and only some families read."""
_OURS = "genk8s_trainers"


def flag_overrides(source: str | None, prompts: Sequence[str] | None) -> list[str]:
    given = {"input": source, "prompts": prompts and as_yaml(list(prompts))}
    return [f"sample.{name}={value}" for name, value in given.items() if value]


def check_takes(family: Family, name: str) -> None:
    """Refuse what would be ignored: the family neither declares this setting anew, nor names it in its code."""
    key = f"sample.{name}"
    if settings_of(family.schema)[key] != settings_of(Config)[key]:
        return
    if not any(_names(source, name) for source in _sources_of(family)):
        raise UserError(
            f"{family.name} takes no {name}, as its code never reads config.{key}. Leave out {FLAGS[name]}."
        )


def _sources_of(family: Family) -> Iterator[str | bytes]:
    yield from (source.content for source in family.pin_code().sources.values() if source.label != _OURS)
    # A task of one's own may inherit its sampler from an installed package.
    for parent in family.load_task().__mro__ if family.origin else ():
        if not parent.__module__.startswith(_OURS):
            with contextlib.suppress(OSError, TypeError):
                yield inspect.getsource(sys.modules[parent.__module__])


def _names(source: str | bytes, name: str) -> bool:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and node.attr == name:
                return True
            if isinstance(node, ast.Constant) and node.value in (name, f"sample.{name}"):
                return True
    return False
