"""Commands that say what a run will cost, and where a live one spends its time."""

import contextlib
import dataclasses
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from genk8s.commands.options import (
    AsJson,
    ConfigFile,
    FamilyName,
    KubeContext,
    Namespace,
    Overrides,
    RunLocation,
    needs_training_extra,
    open_run,
    print_result,
)
from genk8s.profiling.asking import ask_for_profile
from genk8s.profiling.trace import slices_of, summary_of
from genk8s.submission.flag_parsing import node_range
from genk8s.terminal.plan_summary import describe_plan
from genk8s.terminal.profile_summary import describe_profile
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.family import MAIN_PRESET, find_family
from genk8s_trainers.family.run_spec import complete_paths, may_choose_micro_batch
from genk8s_trainers.monitoring.cards import CARDS, Card, card_named
from genk8s_trainers.planning.result import USUAL_CARD, USUAL_MFU, Hardware
from genk8s_trainers.runs.profiles import MOST_STEPS, trace_key
from genk8s_trainers.store import is_remote

app = typer.Typer()

_CARD_NAMES = [card.name for card in CARDS]
_MOST_PROCS = 256


@app.command()
def plan(
    family: FamilyName,
    overrides: Overrides = None,
    nodes: Annotated[str, typer.Option(metavar="N|MIN:MAX", help="Nodes. A range is planned at MIN.")] = "1",
    gpus: Annotated[int, typer.Option(min=0, max=_MOST_PROCS, help="GPUs in each node; 0 plans for CPUs.")] = 1,
    procs: Annotated[
        int | None, typer.Option(min=1, max=_MOST_PROCS, help="Processes in each node; by default one a GPU, or one.")
    ] = None,
    card: Annotated[str, typer.Option(help=f"{', '.join(_CARD_NAMES)}, or any other as GIB:TFLOPS.")] = USUAL_CARD,
    mfu: Annotated[float, typer.Option(help="The share of the card's peak that training reaches.")] = USUAL_MFU,
    samples: Annotated[int | None, typer.Option(min=1, help="The training set's size, for train.epochs.")] = None,
    preset: Annotated[str, typer.Option(help="By default the main one, as for `submit`.")] = MAIN_PRESET,
    config_file: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say what a job will need, with no GPU: memory, the largest micro-batch, traffic, GPU-hours and storage."""
    if not 0.001 <= mfu <= 1:
        raise UserError(f"--mfu cannot be {mfu:g}. Write a share from 0.001 to 1, such as {USUAL_MFU}.")
    if gpus and (procs or 0) > gpus:
        raise UserError(f"--procs {procs} is more than the {gpus} GPUs of a node. Leave --procs out.")
    fewest, most = node_range(nodes)
    hardware = Hardware(fewest, procs or gpus or 1, _card_of(card) if gpus else None, mfu)
    needs_training_extra()
    # What a user's code prints must not spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        found = find_family(family)
        config = found.resolve(preset, config_file, overrides or ())
        complete_paths(config)
        if may_choose_micro_batch(None, config_file, overrides or ()):
            config.train.cut_for(most * hardware.procs)
        config.check_world_size(most * hardware.procs)
        from genk8s_trainers.planning.plan import make_plan

        result = make_plan(found, config, hardware, samples)
    print_result(as_json, dataclasses.asdict(result), describe_plan(result))


@app.command()
def profile(
    location: RunLocation,
    steps: Annotated[int, typer.Option(min=1, max=MOST_STEPS, help="Steps to record.")] = 3,
    rank: Annotated[int, typer.Option(min=0, help="The rank that records them.")] = 0,
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also put the trace here. For a run in S3, by default `.`.")
    ] = None,
    wait: Annotated[int, typer.Option(min=1, max=3600, help="Seconds that the run has to take the request.")] = 60,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Record a few steps of a live run, store a trace for Perfetto, and print where the time goes."""
    run = open_run(location, namespace, context)
    name, answer = ask_for_profile(run, steps, rank, wait)
    content, url = run.store.read(trace_key(name)), f"{run.url}/{trace_key(name)}"
    file = (to or Path()) / f"profile-{name}.json.gz" if to or is_remote(run.url) else None
    if file:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        except OSError as error:
            raise UserError(f"Cannot write {file}: {error.strerror}. The trace is at {url}.") from None
    summary = {"trace": url, "file": file and str(file)} | summary_of(answer, slices_of(content))
    print_result(as_json, summary, describe_profile(summary))


def _card_of(name: str) -> Card:
    if found := re.fullmatch(r"([1-9]\d{0,4}(?:\.\d+)?):([1-9]\d{0,5}(?:\.\d+)?)", name):
        return Card(f"{found[1]} GiB card", float(found[1]), float(found[2]))
    if card := card_named(name):
        return card
    advice = f"Choose from {', '.join(_CARD_NAMES)}, or give its memory and 16-bit peak as GIB:TFLOPS."
    raise unknown("card", name, _CARD_NAMES, advice)
