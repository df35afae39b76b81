"""The `genk8s` commands of a page, held against the real command line and configs without being run."""

import dataclasses
import re
import shlex

import typer

from genk8s.main import app
from genk8s.submission.batch import USAGES
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import LOCAL_PRESET, MAIN_PRESET, family_names, find_family
from genk8s_trainers.family.from_file import is_reference
from genk8s_trainers.inputs import sources_and_overrides
from genk8s_trainers.interop.upstream import split_flags

GROUP = typer.main.get_command(app)
_FENCE = re.compile(r"^ *```\w*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_PLACEHOLDER = re.compile(r"[A-Z][A-Z_0-9]*([,:|][A-Z_0-9]+)*")


@dataclasses.dataclass
class Command:
    words: list[str]
    is_whole: bool
    """In running text a command may lack its arguments."""


def commands_of(text):
    found = []
    for number, part in enumerate(_FENCE.split(text)):
        if number % 2:
            lines = re.findall(r"(?:^ *(?:\$ )?|\$\(|&& |; )genk8s (.*)", part.replace("\\\n", " "), re.MULTILINE)
            found += [Command(_words(line), is_whole=True) for line in lines]
            continue
        for span in re.findall(r"`([^`]+)`", part):
            lines = re.findall(r"(?:^|\$\()genk8s\s([^)]*)", span)
            found += [Command(_words(line), is_whole=False) for line in lines]
    return found


def _words(line):
    """Up to a pipe or the like, and without what a usage line shows as optional."""
    line = re.sub(r"(?<=\s)\[[^]]*\](\.\.\.)?|\s\.\.\.", "", line)
    return shlex.split(re.split(r'\)"| (?:\||>|&&|;) ', line)[0], comments=True)


class Reader:
    """Follows a page, and remembers which family and settings each of its runs has."""

    def __init__(self, family=None):
        self._families = [family] if family in family_names() else family_names()
        self._runs = {}

    def check(self, command):
        name, *words = command.words
        if name.startswith("-"):
            assert any(name in option.opts for option in GROUP.params), f"There is no flag {name}."
            return
        assert name in GROUP.commands, f"There is no command {name}."
        given = _parse(name, words, command.is_whole)
        overrides = split_flags(given["words"] or ())[0] if "words" in given else list(given.get("overrides") or ())
        family, run = given.get("family"), given.get("location")
        if name == "submit" and family in USAGES:
            count = len(USAGES[family].split())
            assert len(overrides) >= count or not command.is_whole, f"It needs {USAGES[family]}."
            first, overrides = next(iter(overrides), None), overrides[count:]
            family, run = (first, None) if family in ("prepare", "sweep") else (None, first)
        for key, _, values in (text.partition("=") for text in given.get("vary") or ()):
            if not _PLACEHOLDER.fullmatch(key):
                overrides.append(f"{key}={re.sub('^(log|uniform):.*:', '', values).rpartition(',')[2]}")
        if "prepare" in (name, given.get("family")):
            overrides = sources_and_overrides(overrides)[1]
        if name != "prepare" and given.get("source"):
            overrides.append(f"sample.input={given['source']}")
        if family and is_reference(family):
            # tests/own_family runs that page's commands.
            return
        if family and not _PLACEHOLDER.fullmatch(family):
            preset = given.get("preset") or (MAIN_PRESET if name in ("submit", "import") else LOCAL_PRESET)
            choices = [(family, LOCAL_PRESET if _PLACEHOLDER.fullmatch(preset) else preset, [])]
        else:
            choices = [self._runs[run]] if run in self._runs else [(each, LOCAL_PRESET, []) for each in self._families]
        chosen = _resolve(choices, overrides)
        if len(choices) == 1 and name in ("run", "submit", "import", "fork"):
            self._runs |= {given[key]: chosen for key in ("out", "name") if given.get(key)}


def _parse(name, words, is_whole):
    command = GROUP.commands[name]
    numeric = [each for each in command.params if each.type_descriptor.annotation in (int, float)]
    names = {name.upper() for each in numeric for name in (*each.opts, each.metavar or each.name)}
    words = [
        "1" if {before.upper(), word} & names and _PLACEHOLDER.fullmatch(word) else word
        for before, word in zip(["", *words], words, strict=False)
    ]
    try:
        return command.make_context(name, list(words)).params
    except Exception as error:
        if is_whole or not re.search("^Missing|requires an argument", error.format_message()):
            raise
        return command.make_context(name, words, resilient_parsing=True).params


def _resolve(choices, overrides):
    """The first of these families, presets and settings with which the overrides are valid."""
    unvalued = [each for each in overrides if _PLACEHOLDER.fullmatch(each.partition("=")[2])]
    valued = [each for each in overrides if each not in unvalued]
    for name, preset, earlier in choices:
        family = find_family(name)
        try:
            if unknown := {each.partition("=")[0] for each in unvalued} - set(settings_of(family.schema)):
                raise UserError(f"There is no key {unknown.pop()}.")
            family.resolve(preset, None, [*earlier, *valued])
        except UserError as error:
            failure = error
        else:
            return name, preset, [*earlier, *valued]
    raise failure
