"""Commands that exchange configs and weights with other projects."""

import dataclasses
import shlex
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from genk8s.commands.options import (
    AsJson,
    FamilyFile,
    FamilyName,
    KubeContext,
    Namespace,
    Overrides,
    RunLocation,
    Step,
    family_of,
    needs_training_extra,
    open_run,
    print_json,
    print_result,
)
from genk8s.replacing import check_export_may_go, locate
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inference.export_ledger import ExportLedger
from genk8s_trainers.interop.upstream import Original, split_flags
from genk8s_trainers.runs import Run
from genk8s_trainers.store import is_remote, open_store
from genk8s_trainers.utils.formatting import counted, some_of

app = typer.Typer()

_OTHER_FORMATS = (".bin", ".ckpt", ".gguf", ".h5", ".npz", ".onnx", ".pkl", ".pt", ".pth", ".safetensor", ".zip")


@app.command("import")
def import_(
    family: FamilyName,
    out: Annotated[str, typer.Option(help="The new run: a folder or s3:// URL.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]... [-- FLAGS]", help="Our settings, then the original script's flags."),
    ] = None,
    config_file: Annotated[Path | None, typer.Option("--config", help="The original's config file.")] = None,
    weights: Annotated[
        str | None,
        typer.Option(help="A safetensors or torch file, or a folder or index of shards: a path or s3:// URL."),
    ] = None,
    preset: Annotated[str | None, typer.Option(help="Fills in what is not given; by default the main one.")] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave out the optimiser's state and the step, to fine-tune.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Take over an original project's config, flags or checkpoint, as a run that samples and trains on."""
    found = find_family(family)
    overrides, flags = split_flags(words or ())
    if not (config_file or weights or flags):
        raise UserError("There is nothing to import. Give --config, --weights, or the original's flags after `--`.")
    needs_training_extra()
    from genk8s_trainers.inference.import_export import import_run
    from genk8s_trainers.interop.weights import read_weights

    original, run = Original(config_file, flags, read_weights(weights) if weights else None), Run(out)
    step = import_run(run, found, original, preset, overrides, weights_only)
    if as_json:
        taken = {"out": run.url, "weights": bool(weights), "step": step}
        print_json(taken | {"ignored": original.dropped, "notes": original.notes})
        return
    for reason in dict.fromkeys(original.dropped.values()):
        names = ", ".join(name for name, why in original.dropped.items() if why == reason)
        print(textwrap.fill(f"Ignored, as {reason}: {names}", 120, subsequent_indent="  ", break_on_hyphens=False))
    for note in original.notes:
        print(note)
    if weights:
        print(f"Imported the weights as step {step}. Draw from them with: {shlex.join(['genk8s', 'sample', out])}")
    print(f"Train with: {shlex.join(['genk8s', 'run', found.reference, '--out', out])}")


@app.command()
def export(
    location: RunLocation,
    out: Annotated[str, typer.Option(help="A .safetensors file, or else a folder: a path or s3:// URL.")],
    overrides: Overrides = None,
    step: Step = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    family_file: FamilyFile = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Write a run's weights as a folder for `from_pretrained`, or as one file under the original project's names."""
    run = open_run(location, namespace, context)
    family_of(run, family_file)
    overrides = ["train.device=cpu", *(overrides or ())]
    if not out.lower().endswith(".safetensors") or (is_remote(out) and out.count("/") < 3):
        _export_folder(run, step, overrides, out, force, as_json)
        return
    store, name = locate(out)
    check_export_may_go(store, name, force)
    needs_training_extra()
    from genk8s_trainers.inference.import_export import exported
    from genk8s_trainers.inference.load import load_trained

    trained = load_trained(run, step, overrides)
    store.write(name, exported(trained))
    print_result(as_json, {"step": trained.step, "out": out}, f"Wrote the weights of step {trained.step} to {out}")


def _export_folder(run: Run, step: WantedStep, overrides: list[str], out: str, force: bool, as_json: bool) -> None:
    store = open_store(out)
    if out.lower().endswith(_OTHER_FORMATS) or (not is_remote(out) and Path(store.url).is_file()):
        raise UserError(f"--out must name a .safetensors file or a folder, and {out} is another kind of file.")
    ledger = ExportLedger(store)
    ledger.check_may_replace(force)
    needs_training_extra()
    from genk8s_trainers.inference.folder_export import OTHER_TENSORS, export_folder
    from genk8s_trainers.inference.load import load_trained

    trained = load_trained(run, step, overrides, with_built=True)
    result = export_folder(trained, ledger)
    parts = (name if folder == "." else f"{folder}/" for name, folder in result.parts.items())
    lines = [f"Wrote {', '.join(parts)} of step {trained.step} to {out}"]
    if names := result.other_tensors:
        lines.append(
            f"{OTHER_TENSORS} holds {counted(len(names), 'more tensor')}, which `from_pretrained` does not "
            f"load: {some_of(names)}"
        )
    if result.removed_secrets:
        lines.append(f"Left these keys out of the configs, as they hold secrets: {some_of(result.removed_secrets)}")
    print_result(as_json, {"step": trained.step, "out": out} | dataclasses.asdict(result), "\n".join(lines))
