"""Commands that choose what to train, and train it on this machine."""

import dataclasses
import json
from typing import Annotated

import typer
import yaml

from genk8s.commands.options import AsJson, ConfigFile, FamilyName, Overrides, print_json
from genk8s_trainers.config.settings import flatten, settings_of
from genk8s_trainers.family import LOCAL_PRESET, family_names, find_family

app = typer.Typer()

Preset = Annotated[str, typer.Option(help="The preset to start from.")]


@app.command()
def families(as_json: AsJson = False) -> None:
    """List the model families and their presets."""
    found = [find_family(name) for name in family_names()]
    if as_json:
        fields = ("name", "summary", "presets", "main_preset")
        print_json([{field: getattr(family, field) for field in fields} for family in found])
        return
    for family in found:
        presets = (f"{preset} (main)" if preset == family.main_preset else preset for preset in family.presets)
        print(f"{family.name}: {family.summary}\n  presets: {', '.join(presets)}")


@app.command()
def config(
    family: FamilyName,
    overrides: Overrides = None,
    preset: Preset = LOCAL_PRESET,
    config_file: ConfigFile = None,
    explain: Annotated[bool, typer.Option("--explain", help="Say what each key means.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the resolved config: defaults, then the preset, then the file, then the overrides."""
    resolved = find_family(family).resolve(preset, config_file, overrides or ())
    values = dataclasses.asdict(resolved)
    if as_json:
        print_json(values)
    elif explain:
        for key, value in flatten(values).items():
            rules = settings_of(type(resolved))[key].rules
            choices = f" One of {', '.join(rules.choices)}." if rules.choices else ""
            print(f"# {rules.doc}{choices}\n{key}: {json.dumps(value, ensure_ascii=False)}")
    else:
        print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")
