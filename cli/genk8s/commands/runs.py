"""Commands that work on a stored run."""

import shlex
from typing import Annotated

import typer

from genk8s.commands.options import (
    AsJson,
    ConfigFile,
    FamilyFile,
    KubeContext,
    Namespace,
    Overrides,
    RunLocation,
    Step,
    family_of,
    needs_training_extra,
    open_run,
    print_result,
)
from genk8s.terminal.progress_bar import showing_progress
from genk8s.terminal.run_summary import describe_run
from genk8s.terminal.sweep_summary import describe_sweep
from genk8s_trainers.config.schema import MAX_SAMPLES, PER_INVOCATION
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.family import MAIN_PRESET
from genk8s_trainers.family.requirements_lock import latest_lock, upload_lock
from genk8s_trainers.family.run_spec import complete_paths
from genk8s_trainers.inference.sample_input import flag_overrides
from genk8s_trainers.runs import Run, forking
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import open_store
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.sweeps.summary import summarize_sweep
from genk8s_trainers.utils.formatting import counted

app = typer.Typer()


@app.command()
def inspect(
    location: RunLocation, as_json: AsJson = False, namespace: Namespace = None, context: KubeContext = None
) -> None:
    """Show a run's state, checkpoints, attempts and first error, or a sweep's trials, from the store alone."""
    run = open_run(location, namespace, context)
    if sweep := Sweep.at(run.url):
        summary = summarize_sweep(sweep)
        print_result(as_json, summary, describe_sweep(summary))
    else:
        summary = summarize(run)
        print_result(as_json, summary, describe_run(summary))


@app.command()
def sample(
    location: RunLocation,
    overrides: Overrides = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=MAX_SAMPLES, help="Samples to draw; by default 16 in most families.")
    ] = None,
    out: Annotated[str | None, typer.Option(help="A folder or s3:// URL; by default samples/RUN-STEP.")] = None,
    source: Annotated[str | None, typer.Option("--input", help="What to start from; sets sample.input.")] = None,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            "--prompt", metavar="TEXT", help="What to draw, for a model that takes captions; may be repeated."
        ),
    ] = None,
    companions: Annotated[
        list[str] | None, typer.Option("--with", metavar="RUN", help="Another run to compose with; may be repeated.")
    ] = None,
    step: Step = None,
    family_file: FamilyFile = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Draw samples from a run's model."""
    run, *others = (open_run(each, namespace, context) for each in (location, *(companions or ())))
    family_of(run, family_file)
    needs_training_extra()
    from genk8s_trainers.inference.load import add_companions, load_trained
    from genk8s_trainers.inference.samples import write_samples

    trained = load_trained(run, step, [*(overrides or ()), *flag_overrides(source, prompts)])
    add_companions(trained, run.family, others)
    store = open_store(out or f"samples/{'+'.join(each.name for each in (run, *others))}-{trained.step}")
    with showing_progress("Sampling", as_json):
        files = write_samples(trained.task, trained.model, count or trained.task.usual_count(), store)
    text = f"Wrote {counted(len(files), 'file')} from step {trained.step} to {store.url}"
    print_result(as_json, {"step": trained.step, "out": store.url, "files": files}, text)


@app.command()
def fork(
    location: RunLocation,
    out: Annotated[str, typer.Option(help="The new run: a folder or s3:// URL.")],
    overrides: Overrides = None,
    step: Step = None,
    config_file: ConfigFile = None,
    family_file: FamilyFile = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Begin a new run from a checkpoint, optimiser included, with other settings. `run` or `submit` then trains it."""
    source = open_run(location, namespace, context)
    family, manifest = family_of(source, family_file), forking.checkpoint_at(source, step)
    own = {key: value for key, value in flatten(manifest.config).items() if key not in PER_INVOCATION}
    config = family.resolve(MAIN_PRESET, config_file, overrides or (), own)
    complete_paths(config)
    lock = latest_lock(source.url)
    forking.fork(source, manifest, config, Run(out))
    if lock:
        upload_lock(lock, out, is_latest=True)
    command = shlex.join(["genk8s", "run", family.reference, "--out", out])
    print(f"Forked step {manifest.step}. Train on with: {command}")
