"""Commands that prepare data, score a model and check a family."""

import dataclasses
import shlex
import tempfile
from typing import Annotated

import typer

from genk8s.commands.options import (
    AsJson,
    ConfigFile,
    FamilyFile,
    FamilyName,
    KubeContext,
    Namespace,
    Overrides,
    RunLocation,
    Step,
    needs_training_extra,
    open_run,
    print_json,
    print_result,
)
from genk8s.terminal.progress_bar import showing_progress
from genk8s.terminal.run_summary import printable
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import LOCAL_PRESET, find_family
from genk8s_trainers.inputs import check_inputs, sources_and_overrides

app = typer.Typer()

Procs = Annotated[int | None, typer.Option(min=1, help="Processes; by default one for each GPU, or one.")]


@app.command()
def prepare(
    family: FamilyName,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder, an archive, a file or an s3:// URL.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]... [KEY=VALUE]...", help="More sources, and settings to override."),
    ] = None,
    out: Annotated[str, typer.Option(help="Where the data go: a folder or an s3:// URL.", show_default=False)] = "",
    preset: Annotated[str, typer.Option(help="The preset that will train on the data.")] = LOCAL_PRESET,
    config_file: ConfigFile = None,
    procs: Procs = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show the splits, the classes and a contact sheet.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Turn your files into the format that a family trains on. The same command again resumes."""
    found = find_family(family)
    more, overrides = sources_and_overrides(words or ())
    config = found.resolve(preset, config_file, overrides)
    if not (out or dry_run):
        raise UserError("Say where the data go, with --out DATA, or add --dry-run.")
    needs_training_extra()
    from genk8s_trainers.batch.prepare import Prepare
    from genk8s_trainers.batch.processes import count_processes, helped_by

    work = Prepare(found.reference, dataclasses.asdict(config), source, out, more)
    if dry_run:
        with showing_progress("Listing", as_json):
            report = work.dry_run()
        print_result(as_json, report, printable(work.describe(report)))
        return
    with showing_progress("Preparing", as_json) as bar, helped_by(work, count_processes(procs, config.train.device)):
        report = work(bar)
    advice = f"Train on them by adding: {shlex.quote(f'data.path={out}')}"
    print_result(as_json, report, f"{printable(work.describe(report))}\n{advice}")


@app.command("eval")
def evaluate(
    location: RunLocation,
    overrides: Overrides = None,
    step: Step = None,
    procs: Procs = None,
    family_file: FamilyFile = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Score a run's model: held-out loss, and for images FD-DINOv2, precision and recall.

    eval.count=50000 draws more images, and eval.guidance=1,2,4 sweeps the guidance scale.
    """
    run = open_run(location, namespace, context)
    needs_training_extra()
    from genk8s_trainers.batch.processes import count_processes, helped_by
    from genk8s_trainers.batch.score import Score
    from genk8s_trainers.batch.shared_job import StoredModel

    model = StoredModel(run.url, step, overrides or [], family_file)
    processes = count_processes(procs, model.train_settings().device)
    with tempfile.TemporaryDirectory() as shared, showing_progress("Scoring", as_json) as bar:
        work = Score(model, shared)
        with helped_by(work, processes):
            report = work(bar)
    print_result(as_json, report, work.describe(report))


@app.command()
def check(
    family: FamilyName,
    overrides: Overrides = None,
    preset: Annotated[str | None, typer.Option(help="By default tiny, or demo for a family without it.")] = None,
    config_file: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Test in a few steps on the CPU that a family trains, resumes and resizes correctly. Exits 2 if a check fails."""
    found = find_family(family)
    preset = preset or ("tiny" if "tiny" in found.presets else LOCAL_PRESET)
    config = found.resolve(preset, config_file, overrides or ())
    needs_training_extra()
    check_inputs(config)
    from genk8s_trainers.conformance.checks import check_family

    findings = []
    for finding in check_family(found, config):
        findings.append(finding)
        if not as_json:
            reason = ": " + finding.message.replace("\n", " ") if finding.message else ""
            print(printable(f"{finding.result:<9}{finding.check}{reason}"), flush=True)
    if as_json:
        print_json([dataclasses.asdict(finding) for finding in findings])
    if any(finding.result not in ("ok", "refused") for finding in findings):
        raise typer.Exit(UserError.exit_code)
