"""Arguments and output that several commands share."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from genk8s.cluster.lookup import find_run, job_names
from genk8s_trainers.config.best import parse_step
from genk8s_trainers.family import Family, family_names, find_family, find_stored_family
from genk8s_trainers.family.run_spec import split_args
from genk8s_trainers.runs import Run
from genk8s_trainers.secrets import mask_values
from genk8s_trainers.utils.extras import missing_extra
from genk8s_trainers.utils.logging import print_verbatim

FamilyName = Annotated[
    str, typer.Argument(metavar="FAMILY", help="A model family; see `genk8s families`.", autocompletion=family_names)
]
FamilyOrScript = Annotated[
    str,
    typer.Argument(
        metavar="FAMILY",
        help="A model family, FILE.py:Name, or a script, whose own arguments follow `--`.",
        autocompletion=family_names,
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A YAML or JSON file of settings.")]
# Typer takes no union, so this `WantedStep` is declared as anything.
Step = Annotated[
    Any,
    typer.Option(
        "--step", parser=parse_step, metavar="STEP", help="A checkpoint's step, or `best`; by default the newest."
    ),
]
FamilyFile = Annotated[
    str | None, typer.Option("--family", metavar="FILE.py:Name", help="The run's family, if it is not installed.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="By default the kubeconfig's.")]
KubeContext = Annotated[str | None, typer.Option("--context", help="A context of the kubeconfig.")]


def _complete_job(ctx: typer.Context) -> list[str]:
    return job_names(ctx.params.get("namespace"), ctx.params.get("context"))


JobName = Annotated[str, typer.Argument(metavar="JOB", help="A job; see `genk8s list`.", autocompletion=_complete_job)]
RunLocation = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run: a folder, an s3:// URL or a job's name.", autocompletion=_complete_job),
]


class WithArgs(TyperCommand):
    """A command that keeps the words after `--` apart, in `ctx.meta["args"]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own, ctx.meta["args"] = split_args(args)
        return super().parse_args(ctx, own)


def print_json(value: Any) -> None:
    print_verbatim(json.dumps(mask_values(value), indent=2) + "\n")


def print_result(as_json: bool, value: Any, text: str) -> None:
    """Print a command's result: `value` as JSON under --json, and otherwise `text`."""
    if as_json:
        print_json(value)
    else:
        print(text)


def family_of(run: Run, family_file: str | None) -> Family:
    """The run's family. A run never chooses code to execute, so one that is not installed comes from --family."""
    if family_file:
        find_family(family_file)
    return find_stored_family(run.family)


def open_run(location: str, namespace: str | None = None, context: str | None = None) -> Run:
    """The run at a folder or URL, or the one that the job of this name trains."""
    return Run(find_run(location, namespace, context))


def needs_training_extra() -> None:
    """Raise `UserError` unless the `train` extra is installed. The client alone comes without it."""
    for module in ("torch", "numpy", "safetensors", "prometheus_client"):
        if importlib.util.find_spec(module) is None:
            raise missing_extra(module, "train")
