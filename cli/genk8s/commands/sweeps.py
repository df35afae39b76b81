"""The command that trains many runs on this machine and compares them."""

import shlex
import uuid
from typing import Annotated

import typer

from genk8s.commands.options import ConfigFile, FamilyName, Overrides, needs_training_extra
from genk8s.terminal.sweep_summary import describe_sweep
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family import LOCAL_PRESET, find_family
from genk8s_trainers.sweeps.halving import DEFAULT_RUNGS
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.sweeps.request import Request, Search
from genk8s_trainers.sweeps.space import USAGE
from genk8s_trainers.sweeps.summary import outcome_of, summarize_sweep
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.pod import leave_on_sigterm

app = typer.Typer()


def _of_search(*flags: str, meaning: str, metavar: str | None = None) -> object:
    return typer.Option(*flags, metavar=metavar, help=f"For a sweep: {meaning}")


Vary = Annotated[list[str] | None, _of_search(metavar="KEY=VALUES", meaning=f"{USAGE}; may be repeated.")]
Metric = Annotated[str | None, _of_search(metavar="NAME", meaning="the score that ranks, such as loss or eval/loss.")]
Maximize = Annotated[bool | None, _of_search("--maximize/--minimize", meaning="by default the lowest score wins.")]
Trials = Annotated[int | None, _of_search(metavar="N", meaning="draw this many trials, in place of the whole grid.")]
Seed = Annotated[int, _of_search(meaning="decides the draws.")]
Halving = Annotated[bool, _of_search("--halving", meaning="stop the worse half of the trials at each rung.")]
Rungs = Annotated[int | None, _of_search(meaning=f"rungs of --halving; by default up to {DEFAULT_RUNGS}.")]


@app.command()
def sweep(
    family: FamilyName,
    overrides: Overrides = None,
    vary: Vary = None,
    metric: Metric = None,
    maximize: Maximize = None,
    trials: Trials = None,
    seed: Seed = 0,
    halving: Halving = False,
    rungs: Rungs = None,
    preset: Annotated[str | None, typer.Option(help=f"By default `{LOCAL_PRESET}`. A sweep keeps its own.")] = None,
    config_file: ConfigFile = None,
    procs: Annotated[int | None, typer.Option(min=1, help="Processes of a trial; by default one a GPU.")] = None,
    out: Annotated[str | None, typer.Option(help="A folder or s3:// URL; by default runs/FAMILY-sweep.")] = None,
) -> None:
    """Train a run for each choice of settings, and name the best. The same command again goes on."""
    found, search = find_family(family), Search(vary or [], metric or "", maximize, trials, seed, halving, rungs)
    place = Sweep(out or f"runs/{found.name}-sweep")
    request = Request(found, preset, overrides or (), search, LOCAL_PRESET).with_file(config_file)
    needs_training_extra()
    from genk8s_trainers.launcher.agent import AgentOptions
    from genk8s_trainers.sweeps.trial import LeavingError
    from genk8s_trainers.sweeps.worker import work_on

    log_to_stdout()
    leave_on_sigterm()
    try:
        work_on(place, request, AgentOptions(procs, is_attended=True), uuid.uuid4().hex)
    except (LeavingError, KeyboardInterrupt):
        raise Genk8sError("Interrupted. The same command goes on from the last saved step.") from None
    summary = summarize_sweep(place)
    print(f"\n{describe_sweep(summary)}")
    if not (outcome := outcome_of(summary)).succeeded:
        raise Genk8sError(outcome.message)
    print(f"\nCompare the trials with: genk8s report {shlex.quote(place.url)}")
