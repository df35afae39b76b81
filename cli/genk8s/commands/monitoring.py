"""Commands that show how runs went."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from genk8s import syncing
from genk8s.commands.options import KubeContext, Namespace, RunLocation, open_run
from genk8s.replacing import check_report_may_go, locate, sealed
from genk8s.terminal.progress_bar import showing_progress
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.finding import find_runs
from genk8s_trainers.store import is_remote
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.sweeps.summary import summarize_sweep
from genk8s_trainers.utils.extras import missing_extra
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.progress import LoggedProgress

app = typer.Typer()


@app.command()
def report(
    locations: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Runs, jobs' names, or folders and s3:// URLs that hold runs.")
    ],
    out: Annotated[str, typer.Option(help="The page: a file or an s3:// URL.")] = "report.html",
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The score that ranks the runs; by default the main one.")
    ] = None,
    maximize: Annotated[
        bool | None, typer.Option("--maximize/--minimize", help="Which end is best; by default its name decides.")
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Write one self-contained HTML page that ranks and compares runs: scores, curves, settings, previews, goodput."""
    from genk8s.report.page import render

    if not out.lower().endswith((".html", ".htm")) or (is_remote(out) and out.count("/") < 3):
        raise UserError(f"--out must name an .html file, such as {out.rstrip('/')}/report.html.")
    store, name = locate(out)
    check_report_may_go(store, name)
    places = [open_run(location, namespace, context) for location in locations]
    runs = {run.url: run for place in places for run in _runs_at(place)}
    sweep = summarize_sweep(found) if len(places) == 1 and (found := Sweep.at(places[0].url)) else None
    with showing_progress("Reading runs", as_json=False) as bar:
        page = render(list(runs.values()), metric, maximize, bar or LoggedProgress("Read", "runs"), sweep)
    store.write(name, sealed(page.encode(errors="replace")))
    print(f"Open {out} in a browser.")


def _runs_at(place: Run) -> list[Run]:
    if not (runs := find_runs(place.store, lambda found: Run(found.store))):
        raise UserError(f"There is no run at or below {place.url}. Give the folder or s3:// URL that was its --out.")
    return runs


@app.command()
def sync(
    location: RunLocation,
    to: Annotated[Path | None, typer.Option(help="Send nothing; put the W&B and TensorBoard files here.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Send to W&B what a run recorded offline."""
    run = open_run(location, namespace, context)
    family, segments = run.family, syncing.wandb_segments(run, unsynced_only=to is None)
    if to is not None:
        try:
            events = syncing.fetch_tensorboard(run, to / "tensorboard")
            for segment in segments:
                syncing.unpack_wandb(run, segment, to / "wandb")
        except OSError as error:
            raise UserError(f"Cannot write to {to}: {error.strerror}. Choose another --to.") from None
        print(f"Put {counted(len(segments), 'W&B segment')} and {counted(events, 'TensorBoard file')} in {to}")
    elif not segments:
        print(f"This {family} run has nothing for W&B that was not sent. It records with track.wandb=true.")
    elif importlib.util.find_spec("wandb") is None:
        raise missing_extra("wandb", "train")
    else:
        with tempfile.TemporaryDirectory(prefix="genk8s-sync-") as scratch:
            syncing.send_to_wandb(run, segments, Path(scratch))
        print(f"Sent {counted(len(segments), 'segment')} to W&B.")
