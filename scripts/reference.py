"""Write the manual's reference from the code: commands, settings and metrics. `make docs` runs this."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from genk8s.main import app
from genk8s_trainers.config import Config
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.settings import Setting, flatten, settings_of
from genk8s_trainers.family import Family, family_names, find_family
from genk8s_trainers.monitoring.metrics import AGES, PER_RANK, RUN_WIDE, Metric

DOCS = Path(__file__).parents[1] / "docs"
FOLDER = DOCS / "reference"
_NOTICE = "<!-- Written by `make docs`. Change the code, not this page. -->\n\n"
_FIXED = "A *fixed* key gives the weights their meaning, so a resume or a fork cannot change it."


def generated_files() -> Iterator[tuple[Path, str]]:
    families = [find_family(name) for name in family_names()]
    pages = {
        DOCS / "reference.md": _index(families),
        FOLDER / "commands.md": _commands(),
        FOLDER / "settings.md": _common_settings(),
        FOLDER / "metrics.md": _metrics(),
        **{FOLDER / f"{family.name}.md": _family_settings(family) for family in families},
    }
    for path, blocks in pages.items():
        yield path, _NOTICE + "\n\n".join(blocks) + "\n"


def _index(families: list[Family]) -> Iterator[str]:
    yield "# Reference"
    rows = [
        ("[Commands](reference/commands.md)", "Every command, with its arguments and flags"),
        ("[Settings](reference/settings.md)", "The config keys that all families have"),
        *((f"[`{each.name}`](reference/{each.name}.md)", "Its presets and its own keys") for each in families),
        ("[Metrics](reference/metrics.md)", "Every Prometheus series"),
    ]
    yield _table(("Page", "Lists"), rows)


def _commands() -> Iterator[str]:
    yield "# Commands"
    group: Any = typer.main.get_command(app)
    yield _table(("Before any command", "Meaning"), map(_parameter, group.params))
    for name, command in group.commands.items():
        yield f"## {name}"
        usage = (
            each.metavar or (each.name.upper() if each.required else f"[{each.name.upper()}]")
            for each in command.params
            if each.param_type_name == "argument"
        )
        needed = (_flag(each) for each in command.params if each.param_type_name == "option" and each.required)
        yield f"`{' '.join(['genk8s', name, *needed, *usage])}`"
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            # This marks a paragraph of a help text that keeps its lines.
            yield f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b") else _escaped(paragraph)
        yield _table(("Argument", "Meaning"), map(_parameter, command.params))


def _flag(option: Any) -> str:
    names = ", ".join([*option.opts, *option.secondary_opts])
    return names if option.is_flag else f"{names} {option.metavar or option.opts[0].lstrip('-').upper()}"


def _parameter(parameter: Any) -> tuple[str, str]:
    is_option = parameter.param_type_name == "option"
    notes = [parameter.help or ""]
    if parameter.default and "default" not in notes[0].lower():
        notes.append(f"By default `{parameter.default}`.")
    if parameter.multiple and "repeated" not in notes[0]:
        notes.append("May be repeated.")
    return f"`{_flag(parameter) if is_option else parameter.metavar or parameter.name.upper()}`", " ".join(notes)


def _common_settings() -> Iterator[str]:
    yield "# Settings of all families"
    yield f"These are the defaults, before any preset. {_FIXED}"
    yield from _sections(_rows(Config))


def _family_settings(family: Family) -> Iterator[str]:
    yield f"# Settings of `{family.name}`"
    presets = (f"`{preset}`" + " (main)" * (preset == family.main_preset) for preset in family.presets)
    yield f"{family.summary}. Its presets are {', '.join(presets)}."
    yield f"It has [the common keys](settings.md) and these, shown with their defaults before any preset. {_FIXED}"
    common = _rows(Config)
    yield from _sections({key: row for key, row in _rows(family.schema).items() if row != common.get(key)})


def _rows(schema: type[Config]) -> dict[str, tuple[str, ...]]:
    defaults = flatten(dataclasses.asdict(schema()))
    return {
        key: (
            f"`{key}`" + " *fixed*" * leaf.rules.fixed,
            f"`{json.dumps(defaults[key])}`",
            _takes(leaf),
            leaf.rules.doc,
        )
        for key, leaf in settings_of(schema).items()
    }


def _takes(leaf: Setting) -> str:
    rules, kind = leaf.rules, "`best`, or int" if leaf.hint == WantedStep else leaf.kind.__name__
    if rules.choices:
        kind = ", ".join(f"`{choice}`" for choice in rules.choices)
    elif rules.minimum is not None and rules.maximum is not None:
        kind += f", {rules.minimum:.10g} to {rules.maximum:.10g}"
    elif rules.minimum is not None:
        kind += f" ≥ {rules.minimum:.10g}"
    elif rules.maximum is not None:
        kind += f" ≤ {rules.maximum:.10g}"
    return "list of " * leaf.is_list + kind + ", or null" * leaf.optional


def _sections(rows: dict[str, tuple[str, ...]]) -> Iterator[str]:
    sections: dict[str, list[tuple[str, ...]]] = {}
    for key, row in rows.items():
        sections.setdefault(key.partition(".")[0], []).append(row)
    for name, listed in sections.items():
        yield f"## {name}"
        yield _table(("Key", "Default", "Takes", "Meaning"), listed)


def _metrics() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "Every series has the labels `run` and `family`. Those that end in `_total` are counters, and the others are "
        "gauges. [Monitoring](../monitoring.md#metrics) says how they are served."
    )
    yield "## For each `rank`"
    yield _table(("Series", "Meaning"), map(_series, PER_RANK))
    yield "## For the run"
    ages = ((f"`genk8s_{name}_age_seconds`", meaning) for name, meaning in AGES.items())
    yield _table(("Series", "Meaning"), [*map(_series, RUN_WIDE), *ages])


def _series(metric: Metric) -> tuple[str, str]:
    label = f"{{{metric.label}}}" if metric.label else ""
    return f"`genk8s_{metric.name}{label}`", metric.meaning


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(_escaped(cell).replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _escaped(text: str) -> str:
    """Outside code, Markdown would take <bucket> for a tag and hide it."""
    return re.sub(r"`[^`]*`|<", lambda found: r"\<" if found[0] == "<" else found[0], " ".join(text.split()))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    files = dict(generated_files())
    for stale in set(FOLDER.glob("*.md")) - set(files):
        stale.unlink()
    for path, content in files.items():
        path.write_text(content)
