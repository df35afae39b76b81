"""Commands that choose what to train, and train it on this machine."""

import dataclasses
import json
import shlex
from typing import Annotated

import typer
import yaml

from genk8s.commands.options import (
    AsJson,
    ConfigFile,
    FamilyName,
    FamilyOrScript,
    Overrides,
    WithArgs,
    needs_training_extra,
    print_json,
)
from genk8s_trainers.config.settings import flatten, settings_of
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import LOCAL_PRESET, family_names, find_family
from genk8s_trainers.family.run_spec import DEFAULT_PRESET_HELP, resolve_run_spec
from genk8s_trainers.family.script import OUTPUT_VARIABLE
from genk8s_trainers.secrets import mask_values
from genk8s_trainers.utils.logging import log_to_stdout, print_verbatim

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
        for key, value in flatten(values, type(resolved)).items():
            rules = settings_of(type(resolved))[key].rules
            choices = f" One of {', '.join(rules.choices)}." if rules.choices else ""
            print(f"# {rules.doc}{choices}\n{key}: {json.dumps(value, ensure_ascii=False)}")
    else:
        print_verbatim(yaml.safe_dump(mask_values(values), sort_keys=False, allow_unicode=True))


@app.command(cls=WithArgs)
def run(
    ctx: typer.Context,
    family: FamilyOrScript,
    overrides: Overrides = None,
    preset: Annotated[str | None, typer.Option(help=DEFAULT_PRESET_HELP)] = None,
    config_file: ConfigFile = None,
    procs: Annotated[int | None, typer.Option(min=1, help="Processes; by default one for each GPU, or one.")] = None,
    out: Annotated[str | None, typer.Option(help="A folder or s3:// URL; by default runs/FAMILY-PRESET.")] = None,
) -> None:
    """Train on this machine, under the same launcher as a pod. The same command again resumes."""
    spec = resolve_run_spec(family, preset, config_file, overrides or (), out, args=ctx.meta["args"])
    needs_training_extra()
    from genk8s_trainers.launcher.agent import AgentOptions, launch

    log_to_stdout()
    outcome = launch(spec, AgentOptions(procs, is_attended=True))
    if outcome is None:
        saved = "the stored output" if spec.is_script else "the last saved step"
        raise Genk8sError(f"Interrupted. The same command goes on from {saved}.")
    if not outcome.succeeded:
        raise (UserError if outcome.is_users_mistake else Genk8sError)(outcome.message)
    if spec.is_script:
        version = spec.open_run().output.newest()
        if version and version.files:
            print(f"{outcome.message} Get its files with: genk8s output {shlex.quote(spec.out)} --to DIR")
        else:
            print(f"{outcome.message} The script wrote nothing to '${OUTPUT_VARIABLE}', so the run has only its log.")
        return
    ending, *failures = outcome.message.split("\n")
    if find_family(family).can_sample:
        use = f"Draw from it with: genk8s sample {shlex.quote(spec.out)}"
    else:
        use = f"Load it in Python with: genk8s.load({spec.out!r}).model"
    print(*failures, f"{ending} {use}", sep="\n")
